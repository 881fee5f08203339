package wire

import (
	"net/netip"

	"github.com/dpeng/dpeng/hw/internal/checksum"
)

// An ipv4Header is an IPv4 header without options.
type ipv4Header struct {
	TOS      uint8
	TotalLen uint16
	ID       uint16
	Fragment uint16 // flags and fragment offset
	TTL      uint8
	Protocol uint8
	Src, Dst [4]byte
}

// Bits of ipv4Header.Fragment.
const (
	dontFragment   = 1 << 14
	moreFragments  = 1 << 13
	fragmentOffset = 1<<13 - 1
)

const ipv4NoOptions = 0x45 // version 4, header length 5 words

// Put writes h with its checksum to the first [IPv4Size] bytes of b.
func (h *ipv4Header) Put(b []byte) {
	be.PutUint32(b, ipv4NoOptions<<24|uint32(h.TOS)<<16|uint32(h.TotalLen))
	be.PutUint32(b[4:], uint32(h.ID)<<16|uint32(h.Fragment))
	be.PutUint32(b[8:], uint32(h.TTL)<<24|uint32(h.Protocol)<<16)
	*(*[4]byte)(b[12:]), *(*[4]byte)(b[16:]) = h.Src, h.Dst
	checksum.PutIPv4(b[:IPv4Size])
}

// Parse decodes h from b and returns the bytes after the header and its options. It does
// not verify the checksum, which the sender may have offloaded to its adapter.
func (h *ipv4Header) Parse(b []byte) (rest []byte, err error) {
	if len(b) < IPv4Size {
		return nil, ErrTruncated
	}
	size := int(b[0]&0xf) * 4
	switch {
	case b[0]>>4 != 4:
		return nil, ErrVersion
	case size < IPv4Size:
		return nil, ErrLength
	case size > len(b):
		return nil, ErrTruncated
	}
	*h = ipv4Header{
		TOS: b[1], TotalLen: be.Uint16(b[2:]), ID: be.Uint16(b[4:]), Fragment: be.Uint16(b[6:]),
		TTL: b[8], Protocol: b[9], Src: [4]byte(b[12:]), Dst: [4]byte(b[16:]),
	}
	return b[size:], nil
}

// toGRH converts h to a GRH with IPv4-mapped GIDs.
func (h *ipv4Header) toGRH() GRH {
	g := GRH{
		TrafficClass: h.TOS, PayloadLen: max(h.TotalLen, IPv4Size) - IPv4Size, HopLimit: h.TTL,
		SGID: GIDOf(netip.AddrFrom4(h.Src)), DGID: GIDOf(netip.AddrFrom4(h.Dst)),
	}
	g.setNextHeader(h.Protocol)
	return g
}
