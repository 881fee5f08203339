package format

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
)

// UnitSize is the size in bytes of a unit, the granularity of WQE segments.
const UnitSize = 16

// A DataSegment16 is one 16-byte unit of a WQE. Its methods access it as each of the
// segment types that all Mellanox ring formats share.
type DataSegment16 [2]BE64

// TerminatorLKey is the lkey of the segment that terminates a receive list shorter than
// its slot. No memory region may have this lkey.
const TerminatorLKey hw.Key = 0x100

// InlineBit marks the first word of an inline segment. The other bits hold the length.
const InlineBit = 1 << 31

// PutData encodes sge as a data segment: length, lkey, address.
func (u *DataSegment16) PutData(sge *hw.SGE) {
	u[0].Set(uint64(len(sge.Buf))<<32 | uint64(sge.LKey))
	u[1].Set(memutil.Addr(sge.Buf))
}

// PutTerminator encodes the terminator of a receive list.
func (u *DataSegment16) PutTerminator() {
	u[0].Set(uint64(TerminatorLKey))
	u[1].Set(0)
}

// Data decodes u as a data segment.
func (u *DataSegment16) Data() Segment {
	first := u[0].Get()
	return Segment{Len: uint32(first >> 32), LKey: hw.Key(first), Addr: u[1].Get()}
}

// IsInline reports whether u starts an inline segment.
func (u *DataSegment16) IsInline() bool { return u[0].Get()>>32&InlineBit != 0 }

// PutRemote encodes r as a remote address segment: address, rkey, zero.
func (u *DataSegment16) PutRemote(r hw.Remote) {
	u[0].Set(r.Addr)
	u[1].Set(uint64(r.RKey) << 32)
}

// Remote decodes u as a remote address segment.
func (u *DataSegment16) Remote() hw.Remote {
	return hw.Remote{Addr: u[0].Get(), RKey: hw.Key(u[1].Get() >> 32)}
}

// PutAtomic encodes the atomic segment of wr: operand, compare value.
func (u *DataSegment16) PutAtomic(wr *hw.SendWR) {
	u[0].Set(wr.Operand)
	u[1].Set(0)
	if wr.Op == hw.OpCompareSwap {
		u[1].Set(wr.Compare)
	}
}

// Atomic decodes u as an atomic segment.
func (u *DataSegment16) Atomic() (operand, compare uint64) { return u[0].Get(), u[1].Get() }
