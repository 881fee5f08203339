// Package wireutil interprets the headers of package wire for the software HCA and
// the capture reader. It maps verbs opcodes and completion statuses to BTH opcodes and
// AETH syndromes and back, builds the ICRC flow of an envelope, and derives the RoCE
// MTU. Every function is pure and allocation-free.
package wireutil

import (
	"net/netip"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/wire"
)

// NewFlow returns the ICRC flow of packets sent in e. e must be valid, as it is after
// a successful Route or Parse; otherwise the flow verifies no ICRC.
func NewFlow(e *wire.Envelope) icrc.Flow {
	var b [wire.MaxEnvelopeSize]byte
	size, err := e.Put(b[:], 0)
	switch {
	case err != nil:
		return icrc.Flow{}
	case !e.Global:
		return icrc.NewFlow(b[:size])
	case e.Framing == wire.InfiniBand:
		return icrc.NewFlow(b[wire.LRHSize:size])
	default:
		return icrc.NewFlow(b[e.Ethernet.Size():size])
	}
}

// NewGRHFlow returns the ICRC flow of RoCEv1 or InfiniBand packets that carry grh.
func NewGRHFlow(grh *wire.GRH) icrc.Flow {
	var b [hw.GRHSize]byte
	grh.Put(b[:])
	return icrc.NewFlow(b[:])
}

// NewUDPFlow returns the ICRC flow of RoCEv2 packets from src to dst, which must have
// the same IP version. IPv4 packets have the DF flag set.
func NewUDPFlow(src, dst netip.AddrPort) icrc.Flow {
	return NewFlow(&wire.Envelope{
		Framing: wire.RoCEv2, Global: true,
		GRH: wire.GRH{SGID: wire.GIDOf(src.Addr()), DGID: wire.GIDOf(dst.Addr())},
		UDP: wire.UDP{SrcPort: src.Port(), DstPort: dst.Port()},
	})
}
