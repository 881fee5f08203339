package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Port is a link's interface to its HCA.
type Port struct {
	*HCA
	Num int
	// Framing is set by the link as it opens.
	Framing wire.Framing
	// Loaded holds the address tables that the driver has loaded into an Ethernet port.
	Loaded Tables
	// Counters are guarded by the HCA's lock.
	Counters hw.Counters
	// Changes counts the calls of ReportChange.
	Changes uint64
	// Capture, unless nil, must be called with every frame sent or received. It does not
	// retain frame.
	Capture func(link hw.LinkLayer, frame []byte)
	// CorruptPacket, unless nil, must be called with every received packet before its ICRC is
	// checked. It may modify packet.
	CorruptPacket func(packet []byte)

	special [hw.GSIQPN + 1]*QP
}

// Tables are a port's address tables. Each slice is replaced as a whole, never modified.
type Tables struct {
	GIDs  []hw.GID
	MACs  []hw.MAC
	VLANs []hw.VLAN
}

// ReportChange reports a change to the port's state, LID, MTU or tables.
func (p *Port) ReportChange(kind hw.EventKind) {
	p.Changes++
	p.RaiseEvent(kind, uint32(p.Num))
}
