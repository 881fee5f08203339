package mlx4

import (
	"math/bits"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

type sendReader struct {
	sendRing
	reassembler reassembler
	link        hw.LinkLayer // of a UD QP; cached when its first WQE is read
}

// SendReader returns the device side of a send ring.
func (Format) SendReader(r format.Ring, q format.SendQueue) format.SendReader {
	return &sendReader{sendRing: newSendRing(r, q)}
}

func (s *sendReader) IsValidDoorbell(doorbell uint64) bool {
	return bits.ReverseBytes32(uint32(doorbell)) == s.qpn<<8
}

// FirstTag returns 0: a tag is a WQE's counter.
func (s *sendReader) FirstTag() format.Tag { return 0 }

func (s *sendReader) Read(from format.Tag, dst []format.WQE) (n int, next format.Tag) {
	s.reassembler.reset()
	position := uint16(from)
	for n < len(dst) {
		slotCount, owner := s.getContiguousSlots(position)
		if s.firstWord(s.blockIndex(position)).LoadAcquire()&ownerBit != owner {
			break
		}
		count := s.readFastPath(position, owner, dst[n:min(len(dst), n+slotCount)])
		if count == 0 {
			s.readSlowPath(position, &dst[n])
			count = 1
		}
		n, position = n+count, position+uint16(count)
	}
	return n, format.Tag(position)
}

// readFastPath decodes the leading fast-path WQEs into dst and returns their number.
func (s *sendReader) readFastPath(counter uint16, owner uint32, dst []format.WQE) (n int) {
	if s.queue.Type.IsDatagram() {
		return 0
	}
	blocks, stride := s.blocks[s.blockIndex(counter):], s.stride
	for position := 0; n < len(dst); n, position = n+1, position+stride {
		w, b := &dst[n], &blocks[position]
		first := b.LoadAcquire()
		data := w.ReadFastPathHeader(b, first^uint64(owner)<<32)
		if data == nil || !w.SetSingleSGE(data) {
			break
		}
		second := b[0][1].Get()
		w.Tag, w.Flags, w.Imm = format.Tag(counter)+format.Tag(n), decodeFlags(0, second), uint32(second)
	}
	return n
}

func (s *sendReader) readSlowPath(counter uint16, w *format.WQE) {
	wqe := s.slot(counter)
	first, second := wqe[0][0].Get(), wqe[0][1].Get()
	units := int(first & format.MaxUnits)
	op, known := format.DecodeOpcode(uint8(first>>32) & 0x1f)
	w.Tag, w.Op, w.Flags, w.Imm = format.Tag(counter), op, decodeFlags(first, second), uint32(second)
	switch {
	case !known || units == 0 || units > len(wqe) || !s.queue.Type.Supports(op):
		w.DataLayout = format.Malformed
	case s.queue.Type.IsSpecial():
		w.DataLayout = s.readMLX(wqe[:units], w)
	default:
		w.DataLayout = s.readSegments(wqe[:units], w)
	}
}

// readSegments decodes the segments after the control segment, and returns the value for w.DataLayout.
func (s *sendReader) readSegments(wqe []format.DataSegment16, w *format.WQE) format.DataLayout {
	rest, ok := w.ReadRemoteSegments(wqe[1:])
	if s.queue.Type.IsDatagram() {
		if ok = len(rest) >= destUnits; ok {
			readDest((*format.AV)(rest), s.linkLayer(), &w.Dest)
			rest = rest[destUnits:]
		}
	}
	switch {
	case !ok:
		return format.Malformed
	case len(rest) == 1 && w.SetSingleSGE(&rest[0]):
		return format.SingleSGE
	case len(wqe) <= blockUnits && isSingleInlineSegment(rest):
		return w.ReadData(rest)
	}
	inline, list, ok := s.reassembler.read(wqe, len(wqe)-len(rest))
	if !ok {
		return format.Malformed
	}
	return setData(w, inline, list)
}

func (s *sendReader) linkLayer() hw.LinkLayer {
	if s.link == 0 {
		s.link = s.queue.GetSource().Port.LinkLayer
	}
	return s.link
}
