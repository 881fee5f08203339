package format

import (
	"math"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// In every format a send WQE consists of one format-specific control unit, then either the
// remote address and atomic segments (connected QPs) or the datagram segment, then the
// data.

// BlockSize is the size of a [WQEBB], and the minimum ring space that a send WQE occupies.
const BlockSize = 64

// A WQEBB is a WQE basic block: 64 bytes of a send ring.
type WQEBB [BlockSize / UnitSize]DataSegment16

// LoadAcquire loads the first 8 bytes of b before any later memory access.
func (b *WQEBB) LoadAcquire() uint64 { return BE64(ring.At64(memutil.Bytes(b[:])).Load()).Get() }

// A FlagCodec translates between [hw.SendFlags] and the flags byte of a format's WQEs. It
// does not cover [hw.Inline], which the data segment encodes.
type FlagCodec struct {
	Bits  [256]uint8        // indexed by hw.SendFlags
	Flags [256]hw.SendFlags // indexed by the WQE's flags byte
}

// NewFlagCodec returns the codec that sets bits[flag] for each flag, and signaled unless
// [hw.Unsignaled] is set.
func NewFlagCodec(signaled uint8, bits map[hw.SendFlags]uint8) (c FlagCodec) {
	for i := range c.Bits {
		if hw.SendFlags(i)&hw.Unsignaled == 0 {
			c.Bits[i] = signaled
		}
		if uint8(i)&signaled != signaled {
			c.Flags[i] = hw.Unsignaled
		}
		for flag, bit := range bits {
			if hw.SendFlags(i)&flag != 0 {
				c.Bits[i] |= bit
			}
			if uint8(i)&bit != 0 {
				c.Flags[i] |= flag
			}
		}
	}
	return c
}

// MaxWQEUnits returns the size in units of the largest WQE on a QP of type t. destUnits is
// the size of the datagram segment, sgeCount the maximum number of SGEs, and inlineUnits
// the size of the largest inline data.
func MaxWQEUnits(t hw.QPType, destUnits, sgeCount, inlineUnits int) int {
	data := max(sgeCount, inlineUnits)
	switch t {
	case hw.RC:
		return 2 + max(data, 2) // An atomic needs an atomic segment and one data segment.
	case hw.UC:
		return 2 + data
	default:
		return 1 + destUnits + data
	}
}

// IsFastPathWR reports whether wr is a send, write or read, with or without immediate
// data, of one non-empty SGE that is not inline. Such requests are the most common, and
// fit in one [WQEBB].
func IsFastPathWR(wr *hw.SendWR) bool {
	return len(wr.SGL) == 1 && len(wr.SGL[0].Buf) > 0 && wr.Flags&hw.Inline == 0 && fastPathOpcodeSizes[wr.Op%8] != 0
}

// EncodeOpcodeSize returns the opcode and size fields of a WQE. Every format stores them
// in the low bits of two consecutive 32-bit words.
func EncodeOpcodeSize(op hw.Opcode, units int) uint64 {
	return uint64(EncodeOpcode(op))<<32 | uint64(units)
}

// fastPathOpcodeSizes holds the EncodeOpcodeSize value of each fast-path WQE. The size is
// 3 units, and so odd, if the WQE has a remote address segment.
var fastPathOpcodeSizes = [8]uint64{
	hw.OpSend: EncodeOpcodeSize(hw.OpSend, 2), hw.OpSendImm: EncodeOpcodeSize(hw.OpSendImm, 2),
	hw.OpWrite: EncodeOpcodeSize(hw.OpWrite, 3), hw.OpWriteImm: EncodeOpcodeSize(hw.OpWriteImm, 3), hw.OpRead: EncodeOpcodeSize(hw.OpRead, 3),
}

// PutFastPathHeader writes the remote address segment of the fast-path request wr, if it
// has one. It returns the unit for the data segment and the [EncodeOpcodeSize] value. It
// must stay small enough to be inlined.
func (b *WQEBB) PutFastPathHeader(wr *hw.SendWR) (data *DataSegment16, opcodeSize uint64) {
	if opcodeSize = fastPathOpcodeSizes[wr.Op%8]; opcodeSize%2 == 0 {
		return &b[1], opcodeSize
	}
	b[1].PutRemote(wr.Remote)
	return &b[2], opcodeSize
}

// ReadFastPathHeader is the inverse of [WQEBB.PutFastPathHeader]. It returns nil if
// opcodeSize is not that of a fast-path WQE.
func (w *WQE) ReadFastPathHeader(b *WQEBB, opcodeSize uint64) (data *DataSegment16) {
	if w.Op = opByCode[uint8(opcodeSize>>32)]; opcodeSize != fastPathOpcodeSizes[w.Op%8] {
		return nil
	}
	if opcodeSize%2 == 0 {
		return &b[1]
	}
	w.Remote = b[1].Remote()
	return &b[2]
}

// SetSingleSGE decodes data as the only data segment of w. It returns false if data is an
// inline segment.
func (w *WQE) SetSingleSGE(data *DataSegment16) bool {
	w.DataLayout, w.Segment = SingleSGE, data.Data()
	return w.Segment.Len&InlineBit == 0
}

// EncodeImmediate returns the last word of the control unit of wr: the immediate data, the
// rkey to invalidate, or 0.
func EncodeImmediate(wr *hw.SendWR) uint32 {
	if wr.Op == hw.OpSendInvalidate {
		return uint32(wr.Remote.RKey)
	}
	return EncodeFastPathImmediate(wr)
}

// EncodeFastPathImmediate is EncodeImmediate for a fast-path request.
func EncodeFastPathImmediate(wr *hw.SendWR) uint32 { return wr.Imm & immediateMasks[wr.Op%8] }

var immediateMasks = [8]uint32{hw.OpSendImm: math.MaxUint32, hw.OpWriteImm: math.MaxUint32}

// PutRemoteSegments writes the remote address and atomic segments of wr, if it has them,
// and returns the remaining units.
func PutRemoteSegments(units []DataSegment16, wr *hw.SendWR) (rest []DataSegment16) {
	if wr.Op.IsSend() {
		return units
	}
	if units[0].PutRemote(wr.Remote); !wr.Op.IsAtomic() {
		return units[1:]
	}
	units[1].PutAtomic(wr)
	return units[2:]
}

// ReadRemoteSegments is the inverse of PutRemoteSegments, for w.Op. ok is false if units is too short.
func (w *WQE) ReadRemoteSegments(units []DataSegment16) (rest []DataSegment16, ok bool) {
	switch {
	case w.Op.IsSend():
		return units, true
	case len(units) == 0 || w.Op.IsAtomic() && len(units) == 1:
		return nil, false
	}
	if w.Remote = units[0].Remote(); !w.Op.IsAtomic() {
		return units[1:], true
	}
	w.Operand, w.Compare = units[1].Atomic()
	return units[2:], true
}

// InlineUnits returns the size in units of one inline segment with n bytes.
func InlineUnits(n int) int { return (4 + n + UnitSize - 1) / UnitSize }

// PutData writes the data of wr, as data segments or as one inline segment, and returns
// the remaining units.
func PutData(units []DataSegment16, wr *hw.SendWR) (rest []DataSegment16) {
	if wr.Flags&hw.Inline == 0 {
		return putList(units, wr.SGL)
	}
	segment, n := memutil.Bytes(units), 0
	for i := range wr.SGL {
		if len(wr.SGL[i].Buf) > 0 {
			n += copy(segment[4+n:], wr.SGL[i].Buf)
		}
	}
	if n == 0 {
		return units
	}
	memutil.View[BE32](segment).Set(InlineBit | uint32(n))
	return units[InlineUnits(n):]
}

// putList writes a data segment per SGE. It omits empty SGEs, because a length of 0 encodes 2 GiB.
func putList(units []DataSegment16, sgl []hw.SGE) (rest []DataSegment16) {
	for i := range sgl {
		if sge := &sgl[i]; len(sge.Buf) > 0 {
			units[0].PutData(sge)
			units = units[1:]
		}
	}
	return units
}

// ReadData is the inverse of PutData. It returns the value for w.DataLayout.
func (w *WQE) ReadData(units []DataSegment16) DataLayout {
	switch {
	case len(units) > 0 && units[0].IsInline():
		data, size := memutil.Bytes(units)[4:], int(units[0].Data().Len&^InlineBit)
		if size > len(data) {
			return Malformed
		}
		w.Inline = data[:size]
		return InlineData
	case len(units) == 1:
		w.Segment = units[0].Data()
		return SingleSGE
	case len(units) <= MaxSegments:
		w.List = units
		return SGEList
	default:
		return Malformed
	}
}
