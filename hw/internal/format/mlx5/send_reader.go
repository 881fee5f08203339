package mlx5

import (
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

type sendReader struct {
	units      []format.DataSegment16
	blocks     []format.WQEBB // aliases the same ring memory
	record     *format.Word
	qpn        uint32
	destUnits  int
	wrapBuffer []format.DataSegment16 // contiguous copy of a WQE that wraps around the ring
}

// SendReader returns the device side of a send ring.
func (Format) SendReader(r format.Ring, q format.SendQueue) format.SendReader {
	return &sendReader{
		units: memutil.Slots[format.DataSegment16](r.Buf), blocks: memutil.Slots[format.WQEBB](r.Buf),
		record: format.WordAt(r.Record), qpn: r.Num, destUnits: countDestUnits(q),
	}
}

// IsValidDoorbell checks the QPN in doorbell, which holds the first 8 bytes of a WQE.
func (s *sendReader) IsValidDoorbell(doorbell uint64) bool {
	_, second := format.DecodeDoorbell(doorbell)
	return second>>8 == s.qpn
}

// FirstTag returns 0: a tag is the counter of a WQE's first block.
func (s *sendReader) FirstTag() format.Tag { return 0 }

func (s *sendReader) Read(from format.Tag, dst []format.WQE) (n int, next format.Tag) {
	counter, end := uint16(from), uint16(s.record.LoadAcquire())
	for ; n < len(dst) && counter != end; n++ {
		w, b := &dst[n], &s.blocks[int(counter)&(len(s.blocks)-1)]
		second := b[0][1].Get()
		w.Tag, w.Flags, w.Imm = format.Tag(counter), controlFlags.Flags[uint8(second>>32)], uint32(second)
		if data := w.ReadFastPathHeader(b, b[0][0].Get()^encodeControlWords(counter, s.qpn)); data != nil && s.destUnits == 0 && w.SetSingleSGE(data) {
			counter++
		} else {
			counter += uint16(s.readSlowPath(counter, b[0][0].Get(), w))
		}
	}
	return n, format.Tag(counter)
}

// readSlowPath decodes the opcode and data of any WQE. first is its first 8 bytes. It
// returns the number of blocks that the WQE occupies.
func (s *sendReader) readSlowPath(counter uint16, first uint64, w *format.WQE) (blocks int) {
	units := int(first & format.MaxUnits)
	op, known := format.DecodeOpcode(uint8(first >> 32))
	w.Op, w.DataLayout = op, format.Malformed
	if !known || units == 0 || first != encodeControlWords(counter, s.qpn)|format.EncodeOpcodeSize(op, units) {
		return 1
	}
	if wqe := s.getContiguousWQE(counter, units)[1:]; len(wqe) >= s.destUnits {
		if s.destUnits > 0 {
			readDest(wqe[:s.destUnits], w)
		}
		if data, ok := w.ReadRemoteSegments(wqe[s.destUnits:]); ok {
			w.DataLayout = w.ReadData(data)
		}
	}
	return countBlocks(units)
}

// getContiguousWQE returns the units of the WQE at counter as one slice. s.wrapBuffer
// suffices because at most one posted WQE wraps around the ring.
func (s *sendReader) getContiguousWQE(counter uint16, units int) []format.DataSegment16 {
	wqe := s.units[int(counter)*blockUnits&(len(s.units)-1):]
	if units <= len(wqe) {
		return wqe[:units]
	}
	s.wrapBuffer = append(s.wrapBuffer[:0], wqe...)
	s.wrapBuffer = append(s.wrapBuffer, s.units[:min(units-len(wqe), len(s.units))]...)
	return s.wrapBuffer
}
