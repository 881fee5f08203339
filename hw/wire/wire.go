// Package wire serializes and parses InfiniBand, RoCEv1 and RoCEv2 frames, and builds and
// reads the headers of UD messages. It does no I/O, and serializing and parsing do not
// allocate.
//
//	InfiniBand  LRH [GRH]                 | BTH ... payload pad ICRC | VCRC
//	RoCEv1      Ethernet GRH              | BTH ... payload pad ICRC |
//	RoCEv2      Ethernet IPv4-or-IPv6 UDP | BTH ... payload pad ICRC |
//
// The bytes from BTH to ICRC are called the packet. The packet starts with a [Header], is
// identical in every [Framing], and is the payload that a UDP socket sees. The headers
// before it are the [Envelope]. A [Frame] is both.
//
// To serialize a frame, fill in a [Frame], or get one from [Datagram.Frame], and call
// [Frame.Put]. [Frame.Parse] decodes one and verifies its CRCs. [ParseGRHArea] and
// [ReplyPath] read the 40 bytes at the start of a UD receive buffer.
//
// Every Put method panics if its buffer is too short. Every Parse method accepts arbitrary
// input, and the slices that it returns alias that input.
package wire

import (
	"encoding/binary"

	"github.com/dpeng/dpeng/hw"
)

// Header and trailer sizes in bytes.
const (
	LRHSize          = 8
	EthernetSize     = 14
	VLANSize         = 4
	IPv4Size         = 20
	UDPSize          = 8
	BTHSize          = 12
	DETHSize         = 8
	RETHSize         = 16
	AtomicETHSize    = 28
	AETHSize         = 4
	AtomicAckETHSize = 8
	ImmSize          = 4
	IETHSize         = 4
	ICRCSize         = 4
	VCRCSize         = 2

	// MaxHeaderSize is the size of the largest [Header].
	MaxHeaderSize = BTHSize + AtomicETHSize
	// MaxEnvelopeSize is the size of the largest [Envelope].
	MaxEnvelopeSize = EthernetSize + VLANSize + hw.GRHSize + UDPSize
	// MaxPayloadSize is the largest path MTU.
	MaxPayloadSize = 4096
	// MinPacketSize is the size of a BTH and an ICRC.
	MinPacketSize = BTHSize + ICRCSize
	// MaxPacketSize is the size of the largest packet, from BTH to ICRC.
	MaxPacketSize = BTHSize + RETHSize + ImmSize + MaxPayloadSize + ICRCSize
	// MaxFrameSize is the size of the largest [Frame].
	MaxFrameSize = MaxEnvelopeSize + MaxPacketSize
)

// DefaultPKey is the P_Key of a full member of the default partition.
const DefaultPKey = 0xffff

const mask24 = 1<<24 - 1

// Headers are big-endian, and CRCs little-endian.
var (
	be = binary.BigEndian
	le = binary.LittleEndian
)

// maskIf returns mask if set, and otherwise zero.
func maskIf[T ~uint8 | ~uint16 | ~uint32 | ~uint64](set bool, mask T) T {
	if set {
		return mask
	}
	return 0
}
