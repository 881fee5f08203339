package main

import (
	"encoding/binary"

	"github.com/gopacket/gopacket"
	"golang.org/x/sys/unix"
)

var be, native = binary.BigEndian, binary.NativeEndian

// A packet is an IP packet.
type packet []byte

// A segment is the TCP or UDP part of a packet.
type segment struct {
	start, checksumOffset int // offsets of the segment in the packet, and of the checksum in the segment
	protocol              uint8
	addresses             []byte
}

// findSegment returns the segment that directly follows a fixed-size IP header and fills the
// rest of the packet. With IPv4 options or IPv6 extension headers, the checksum may cover
// other addresses.
func (p packet) findSegment() (s segment, ok bool) {
	switch {
	case len(p) >= 20 && p[0] == 0x45 && int(be.Uint16(p[2:])) == len(p):
		s = segment{start: 20, protocol: p[9], addresses: p[12:20]}
	case len(p) >= 40 && p[0]>>4 == 6 && int(be.Uint16(p[4:])) == len(p)-40:
		s = segment{start: 40, protocol: p[6], addresses: p[8:40]}
	}
	switch rest := p[s.start:]; s.protocol {
	case unix.IPPROTO_TCP:
		s.checksumOffset, ok = 16, len(rest) >= 20
	case unix.IPPROTO_UDP:
		s.checksumOffset, ok = 6, len(rest) >= 8 && int(be.Uint16(rest[4:])) == len(rest)
	}
	return s, ok
}

func (p packet) putIPoIBHeader(header []byte) {
	etherType := uint32(unix.ETH_P_IP)
	if p[0]>>4 == 6 {
		etherType = unix.ETH_P_IPV6
	}
	be.PutUint32(header, etherType<<16)
}

// The TUN header is a virtio_net_hdr. With the flag NEEDS_CSUM, a packet's checksum field
// holds only the pseudo-header sum, and csum_start and csum_offset locate the field.
const (
	tunHeaderSize                     = 10
	csumStartOffset, csumOffsetOffset = 6, 8
)

// deferChecksum reports whether the HCA must compute the TCP or UDP checksum. If the kernel
// left a checksum incomplete in a packet that the HCA cannot parse, deferChecksum computes it.
func (p packet) deferChecksum(tunHeader []byte) bool {
	if tunHeader[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 {
		return false
	}
	start, field := int(native.Uint16(tunHeader[csumStartOffset:])), int(native.Uint16(tunHeader[csumOffsetOffset:]))
	if s, ok := p.findSegment(); ok && s.start == start && s.checksumOffset == field {
		return true
	}
	sum := gopacket.FoldChecksum(gopacket.ComputeChecksum(p[start:], 0))
	if sum == 0 {
		sum = 0xffff // In UDP, zero means no checksum.
	}
	be.PutUint16(p[start+field:], sum)
	return false
}

// putTUNHeader writes a header that tells the kernel whether to skip the TCP or UDP checksum.
// TUN ignores the flag DATA_VALID, so a verified packet is marked NEEDS_CSUM instead. The
// kernel does not verify such a packet, and completes its checksum when forwarding it.
func (p packet) putTUNHeader(header []byte, verified bool) {
	clear(header[:tunHeaderSize])
	s, ok := p.findSegment()
	if !verified || !ok {
		return
	}
	header[0] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
	native.PutUint16(header[csumStartOffset:], uint16(s.start))
	native.PutUint16(header[csumOffsetOffset:], uint16(s.checksumOffset))
	pseudo := gopacket.ComputeChecksum(s.addresses, uint32(s.protocol)+uint32(len(p)-s.start))
	be.PutUint16(p[s.start+s.checksumOffset:], ^gopacket.FoldChecksum(pseudo))
}
