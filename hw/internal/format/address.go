package format

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
)

// An Address is a path resolved for one port. Fields that a format does not encode decode as zero.
type Address struct {
	hw.Path
	Port uint8
	PD   uint32 // 24 bits

	// Ethernet is set if DMAC and VLAN are valid. Otherwise an Ethernet port derives them from Path.
	Ethernet bool
	DMAC     hw.MAC
	VLAN     wire.VLAN
}

// An AV is the segment of a UD WQE that holds its address vector.
type AV [3]DataSegment16

// ViewAV reinterprets av as the format-specific structure T.
func ViewAV[T any](av *AV) *T { return memutil.View[T](memutil.Bytes(av[:])) }

// An AH is an address handle that a [SendWriter] can use.
type AH interface {
	hw.AH
	// Vector returns the handle's encoded address vector, which is read-only.
	Vector() *AV
}

// VectorOf returns the address vector of dest.AH.
func VectorOf(dest *hw.Dest) *AV { return dest.AH.(AH).Vector() } //nolint:forcetypeassert // The driver has checked the handle.

// A Dest is the destination of a UD WQE.
type Dest struct {
	Address
	QPN       hw.QPN
	QKey      uint32
	PKeyIndex uint16 // GSI QP only

	// HasHeaders is set if the driver built the packet headers. PKey and PSN then override the QP's values.
	HasHeaders bool
	PKey       uint16
	PSN        hw.PSN
}

// A Vector is the 32-byte address vector of mthca and mlx4, followed by the QPN and Q_Key
// words of a datagram segment.
type Vector struct {
	PortPD   BE32 // flags | port<<24 | PD
	_        uint8
	GSLID    uint8 // GRH<<7 | source path bits
	DLID     BE16
	_        uint8
	GIDIndex uint8
	Rate     uint8
	HopLimit uint8
	Flow     BE32 // SL<<28 | class<<20 | flow label
	DGID     hw.GID

	QPN, QKey BE32
}

const (
	// VectorGRH is the bit of [Vector.GSLID] that enables the GRH.
	VectorGRH = 1 << 7
	// Mask24 masks a QPN, a PD number or a 24-bit counter.
	Mask24 = 1<<24 - 1

	vectorPortMask = 0x1f // mask of the port number; the higher bits are flags
)

// EncodeFlow returns the traffic class and flow label of p, packed as in the first word of a GRH.
func EncodeFlow(p *hw.Path) uint32 { return uint32(p.TrafficClass)<<20 | p.FlowLabel }

// DecodeFlow is the inverse of EncodeFlow. It ignores the top four bits of word.
func DecodeFlow(p *hw.Path, word uint32) { p.TrafficClass, p.FlowLabel = uint8(word>>20), word&0xfffff }

// Put encodes a, with sl as the 4-bit service level.
func (v *Vector) Put(a *Address, sl uint8) {
	var flow uint32
	if a.Global {
		v.GSLID, v.GIDIndex, v.HopLimit, v.DGID, flow = VectorGRH, a.GIDIndex, a.HopLimit, a.DGID, EncodeFlow(&a.Path)
	}
	v.PortPD.Set(uint32(a.Port)<<24 | a.PD&Mask24)
	v.DLID.Set(uint16(a.DLID))
	v.Flow.Set(uint32(sl)<<28 | flow)
}

// SetDestination sets QPN and QKey, the fields that vary between sends through one address handle.
func (v *Vector) SetDestination(dest *hw.Dest) {
	v.QPN.Set(uint32(dest.QPN))
	v.QKey.Set(dest.QKey)
}

// Read decodes v into d. It is the inverse of Put and SetDestination.
func (v *Vector) Read(d *Dest) {
	*d = Dest{QPN: hw.QPN(v.QPN.Get() & Mask24), QKey: v.QKey.Get()}
	d.Port, d.PD = uint8(v.PortPD.Get()>>24)&vectorPortMask, v.PortPD.Get()&Mask24
	d.DLID, d.SL = hw.LID(v.DLID.Get()), uint8(v.Flow.Get()>>28)
	if v.GSLID&VectorGRH != 0 {
		d.Global, d.GIDIndex, d.HopLimit, d.DGID = true, v.GIDIndex, v.HopLimit, v.DGID
		DecodeFlow(&d.Path, v.Flow.Get())
	}
}
