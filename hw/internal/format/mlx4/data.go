package mlx4

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// An inline segment must not cross a 64-byte block boundary, so inline data is split into
// one segment per block.

const inlineHeaderSize = 4

// countInlineUnits returns the number of units that n inline bytes occupy, starting at
// unit index from.
func countInlineUnits(from, n int) int {
	inFirst := format.BlockSize - from%blockUnits*format.UnitSize - inlineHeaderSize
	const inOther = format.BlockSize - inlineHeaderSize
	segments := 1 + (max(n-inFirst, 0)+inOther-1)/inOther
	return (n + segments*inlineHeaderSize + format.UnitSize - 1) / format.UnitSize
}

// An inlineWriter writes inline data as one segment per block.
type inlineWriter struct {
	wqe        []byte
	start, end int // byte offsets of the open segment, including its header
}

func newInlineWriter(wqe []format.DataSegment16, from int) inlineWriter {
	return inlineWriter{wqe: memutil.Bytes(wqe), start: from * format.UnitSize, end: from*format.UnitSize + inlineHeaderSize}
}

func (in *inlineWriter) write(data []byte) {
	for len(data) > 0 {
		if in.end%format.BlockSize == 0 {
			in.close()
			in.start, in.end = in.end, in.end+inlineHeaderSize
		}
		n := copy(in.wqe[in.end:memutil.AlignUp(in.end, format.BlockSize)], data)
		in.end, data = in.end+n, data[n:]
	}
}

// close writes the header of the open segment, unless the segment is empty, and returns
// the index of the next free unit.
func (in *inlineWriter) close() (next int) {
	n := in.end - in.start - inlineHeaderSize
	if n == 0 {
		return in.start / format.UnitSize
	}
	format.WordAt(in.wqe[in.start:]).StoreRelease(format.InlineBit | uint32(n))
	return (in.end + format.UnitSize - 1) / format.UnitSize
}

// putData writes headers as inline data, followed by the data of wr, starting at unit
// index from. It returns the index of the next free unit.
func putData(wqe []format.DataSegment16, from int, headers []byte, wr *hw.SendWR) (next int) {
	in := newInlineWriter(wqe, from)
	if in.write(headers); wr.Flags&hw.Inline != 0 {
		for i := range wr.SGL {
			in.write(wr.SGL[i].Buf)
		}
		return in.close()
	}
	from = in.close()
	for i := len(wr.SGL) - 1; i >= 0; i-- {
		putSegment(&wqe[from+i], &wr.SGL[i])
	}
	return from + len(wr.SGL)
}

// A dataSegment is an mlx4_wqe_data_seg.
type dataSegment struct {
	length format.Word
	lkey   format.BE32
	addr   format.BE64
}

// putSegment writes the length last. It encodes an empty SGE as an empty inline segment,
// because a length of 0 encodes 2 GiB.
func putSegment(u *format.DataSegment16, sge *hw.SGE) {
	s := memutil.View[dataSegment](memutil.Bytes(u[:]))
	s.lkey.Set(uint32(sge.LKey))
	s.addr.Set(memutil.Addr(sge.Buf))
	if len(sge.Buf) == 0 {
		s.length.StoreRelease(format.InlineBit)
	} else {
		s.length.StoreRelease(uint32(len(sge.Buf)))
	}
}

// A reassembler concatenates split inline segments and drops the empty ones. The slices
// that it returns are valid until reset.
type reassembler struct {
	bytes []byte
	units []format.DataSegment16
}

func (s *reassembler) reset() { s.bytes, s.units = s.bytes[:0], s.units[:0] }

// read returns the inline bytes of wqe from unit index from, and the data segments after
// them. ok is false for a stamped block, or any other inline segment that crosses a block
// boundary.
func (s *reassembler) read(wqe []format.DataSegment16, from int) (inline []byte, list []format.DataSegment16, ok bool) {
	firstByte, firstUnit := len(s.bytes), len(s.units)
	for index := from; index < len(wqe); index++ {
		if !wqe[index].IsInline() {
			s.units = append(s.units, wqe[index])
			continue
		}
		capacity := memutil.Bytes(wqe[index:min(len(wqe), memutil.AlignUp(index+1, blockUnits))])[inlineHeaderSize:]
		n := int(wqe[index].Data().Len &^ format.InlineBit)
		if n > len(capacity) || n > 0 && len(s.units) > firstUnit {
			return nil, nil, false
		}
		s.bytes, index = append(s.bytes, capacity[:n]...), index+format.InlineUnits(n)-1
	}
	return s.bytes[firstByte:], s.units[firstUnit:], true
}

// isSingleInlineSegment reports whether units are exactly one non-empty inline segment,
// which needs no reassembly.
func isSingleInlineSegment(units []format.DataSegment16) bool {
	if len(units) == 0 || !units[0].IsInline() {
		return false
	}
	n := int(units[0].Data().Len &^ format.InlineBit)
	return n > 0 && format.InlineUnits(n) == len(units)
}

// setData sets the data of w to inline or to list, of which at most one may be non-empty,
// and returns the value for w.DataLayout.
func setData(w *format.WQE, inline []byte, list []format.DataSegment16) format.DataLayout {
	switch {
	case len(inline) == 0:
		return w.ReadData(list)
	case len(list) == 0:
		w.Inline = inline
		return format.InlineData
	default:
		return format.Malformed
	}
}
