// Package checksum computes the Internet checksum (RFC 1071) of IPv4 headers, TCP
// segments and UDP datagrams. Package wire uses it for RoCEv2 headers, and the
// software HCA to emulate IPoIB checksum offload.
package checksum

import (
	"encoding/binary"
	"math/bits"
)

var be, le = binary.BigEndian, binary.LittleEndian

// sumOK is the one's complement sum of data that includes a correct checksum.
const sumOK = 0xffff

// sum16 returns the one's complement sum of initial and the big-endian 16-bit words of b.
// An odd last byte is padded with zero.
//
// Byte-swapping every word byte-swaps the sum, and 2^64 is 1 modulo 2^16-1, so the loop
// adds 64 bits at a time in memory order.
func sum16(initial uint32, b []byte) uint16 {
	var sum, carries uint64
	for ; len(b) >= 64; b = b[64:] {
		line := (*[64]byte)(b)
		s, c := bits.Add64(sum, le.Uint64(line[0:]), 0)
		s, c = bits.Add64(s, le.Uint64(line[8:]), c)
		s, c = bits.Add64(s, le.Uint64(line[16:]), c)
		s, c = bits.Add64(s, le.Uint64(line[24:]), c)
		s, c = bits.Add64(s, le.Uint64(line[32:]), c)
		s, c = bits.Add64(s, le.Uint64(line[40:]), c)
		s, c = bits.Add64(s, le.Uint64(line[48:]), c)
		sum, c = bits.Add64(s, le.Uint64(line[56:]), c)
		carries += c
	}
	sum = sum>>32 + sum&0xffffffff + carries
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(le.Uint32(b))
	}
	for i, tail := range b {
		sum += uint64(tail) << (8 * i)
	}
	return foldCarries(uint64(bits.ReverseBytes16(foldCarries(sum))) + uint64(initial))
}

func foldCarries(sum uint64) uint16 {
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}

// A segment is a complete TCP segment or UDP datagram.
type segment struct {
	bytes      []byte
	protocol   uint8
	addressSum uint16 // sum of the source and destination IP addresses
}

const (
	protocolTCP = 6
	protocolUDP = 17
	udpSize     = 8
	tcpSize     = 20
)

// checksumField returns the two bytes of the checksum field.
func (s segment) checksumField() []byte {
	if s.protocol == protocolTCP {
		return s.bytes[16:18]
	}
	return s.bytes[6:8]
}

// sum returns the sum of the segment and its pseudo-header.
func (s segment) sum() uint16 {
	return sum16(uint32(s.addressSum)+uint32(s.protocol)+uint32(len(s.bytes)), s.bytes)
}

// putChecksum writes the checksum of s. In UDP, 0 means no checksum, so a result of 0 is
// written as 0xffff.
func (s segment) putChecksum() {
	clear(s.checksumField())
	sum := ^s.sum()
	if sum == 0 && s.protocol == protocolUDP {
		sum = 0xffff
	}
	be.PutUint16(s.checksumField(), sum)
}

// PutIPv4 writes the checksum of an IPv4 header, options included.
func PutIPv4(header []byte) {
	clear(header[10:12])
	be.PutUint16(header[10:], ^sum16(0, header))
}

// VerifyIPv4 reports whether an IPv4 header, options included, has a correct checksum.
func VerifyIPv4(header []byte) bool { return sum16(0, header) == sumOK }

// PutUDP writes the checksum of a UDP datagram from IP address src to dst.
func PutUDP(datagram, src, dst []byte) {
	segment{datagram, protocolUDP, sum16(uint32(sum16(0, src)), dst)}.putChecksum()
}
