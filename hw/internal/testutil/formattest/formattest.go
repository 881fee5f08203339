// Package formattest tests a ring format against independently produced bytes. It defines
// the work requests and completions that every format's tests use. Each format supplies a
// [Reference] with their expected encodings, from a C program or from
// testdata/vectors.txt.
package formattest

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// Field values that every Reference also uses.
const (
	QPN     = 0xabcdef
	PeerQPN = 0x123456
	CQN     = 0x654321
	LKey    = 0x11223344
	RKey    = 0x55667788
	QKey    = 0x01020304
	Imm     = 0x0a0b0c0d
	LID     = 0xbeef
	SL      = 5
	PD      = 0x778899
	Tag     = 0x1240
	Length  = 0x010203
)

// The MACs of an Ethernet port and of its peer.
var (
	OwnMAC  = hw.MAC{2, 0xa1, 0xa2, 0xa3, 0xa4, 0xa5}
	PeerMAC = hw.MAC{2, 0xb1, 0xb2, 0xb3, 0xb4, 0xb5}
)

// A Subject is a format under test.
type Subject struct {
	format.Format
	// Geometry and Offset describe the send ring of the format's Reference.
	Geometry format.Geometry
	Offset   int
	// CQESize is the size of the structure at the end of a CQ's slot.
	CQESize int
	// TagIsOffset is set if a tag is a WQE's byte offset instead of its counter.
	TagIsOffset bool
}

// memory is the buffer that work requests refer to. Byte i has the value i mod 256.
var memory = func() (m [1024]byte) {
	for i := range m {
		m[i] = byte(i)
	}
	return m
}()

// SGL returns a scatter/gather list from (offset, length) pairs within the test buffer.
func SGL(pairs ...int) (list []hw.SGE) {
	for pair := range slices.Chunk(pairs, 2) {
		list = append(list, hw.SGE{Buf: memory[pair[0]:][:pair[1]], LKey: LKey})
	}
	return list
}

// toSegments returns the segments that the device side should decode from list.
func toSegments(list []hw.SGE) (expected []format.Segment) {
	for _, sge := range list {
		if len(sge.Buf) > 0 {
			expected = append(expected, format.Segment{Addr: memutil.Addr(sge.Buf), Len: uint32(len(sge.Buf)), LKey: sge.LKey})
		}
	}
	return expected
}

// A Ring is a format.Ring whose doorbell register is ordinary memory.
type Ring struct {
	format.Ring
	Register []byte
}

// NewRing returns a zeroed ring.
func NewRing(geometry format.Geometry, num uint32) Ring {
	register := make([]byte, 16)[:8]
	return Ring{
		Register: register,
		Geometry: geometry,
		Num:      num,
		Buf:      make([]byte, geometry.Size()),
		Record:   make([]byte, format.RecordSize),
		Doorbell: ring.NewMappedDoorbell(register),
	}
}

// Slot returns the slot for counter.
func (r Ring) Slot(counter int) []byte { return r.Buf[counter%r.Slots*r.Stride:][:r.Stride] }

// NewLocalAddress returns an address without a GRH.
func NewLocalAddress() format.Address {
	return format.Address{Port: 2, PD: PD, DLID: LID, SL: SL}
}

// NewGlobalAddress returns an InfiniBand address with a GRH.
func NewGlobalAddress() format.Address {
	a := NewLocalAddress()
	a.Global, a.GIDIndex, a.HopLimit, a.TrafficClass, a.FlowLabel, a.DGID = true, 3, 64, 0x28, 0xfedcb, hw.GID{0: 0xfe, 15: 9}
	return a
}

// NewUntaggedAddress returns an Ethernet address with no VLAN.
func NewUntaggedAddress() format.Address {
	a := NewGlobalAddress()
	a.DLID, a.Ethernet, a.DMAC = 0, true, PeerMAC
	return a
}

// NewTaggedAddress returns an Ethernet address on a VLAN.
func NewTaggedAddress(id uint16) format.Address {
	a := NewUntaggedAddress()
	a.VLAN = wire.VLAN{Tagged: true, ID: id, Priority: SL}
	return a
}

// A fakeAH is an address handle without a device.
type fakeAH struct {
	hw.AH
	to     format.Address
	vector format.AV
}

func (h *fakeAH) Vector() *format.AV { return &h.vector }

// NewDest returns the peer's QP at the address to. It panics if the format cannot encode to.
func (s Subject) NewDest(to format.Address) *hw.Dest {
	vector, err := s.EncodeAV(&to)
	if err != nil {
		panic(err)
	}
	return &hw.Dest{AH: &fakeAH{to: to, vector: vector}, QPN: PeerQPN, QKey: QKey}
}

func getAddress(d *hw.Dest) format.Address { return d.AH.(*fakeAH).to } //nolint:forcetypeassert // Dest made it.

// NewSendQueue returns the send queue of a QP of type t, on a port with the given framing.
func NewSendQueue(t hw.QPType, framing wire.Framing) format.SendQueue {
	source := format.SourceAddress{Framing: framing, PKeyIndex: 2, QKey: hw.GSIQKey, SendPSN: 0xfffffe, Port: hw.PortInfo{
		LinkLayer: hw.InfiniBand, LID: 7, GIDs: []hw.GID{{0: 0xfe, 15: 1}, 3: {0: 0xfe, 15: 3}}, PKeys: []uint16{0xffff, 0x8001, 0x8002, 0},
	}}
	if framing != wire.InfiniBand {
		source.Port.LinkLayer, source.Port.LID, source.Port.MACs = hw.Ethernet, 0, []hw.MAC{OwnMAC}
	}
	return format.SendQueue{Type: t, GetSource: func() format.SourceAddress { return source }}
}
