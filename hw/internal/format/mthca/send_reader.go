package mthca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A tag is a WQE's byte offset in the QP's buffer. Bit 0, which is clear in every offset,
// holds the parity of the pass, to distinguish a full ring from an empty one. CQEs omit
// it.
const tagPassBit = 1

type sendReader struct{ sendRing }

// SendReader returns the device side of a send ring.
func (Format) SendReader(r format.Ring, q format.SendQueue) format.SendReader {
	return &sendReader{newSendRing(r, q)}
}

// IsValidDoorbell reports whether doorbell matches the link to the first WQE that it announces.
func (s *sendReader) IsValidDoorbell(doorbell uint64) bool {
	first, _ := format.DecodeDoorbell(doorbell)
	counter := uint16(first >> 8)
	return doorbell == encodeSendDoorbell(s.qpn, counter, int(first>>24), s.link(counter).Get())
}

func (s *sendReader) FirstTag() format.Tag { return s.tag(0) }

func (s *sendReader) tag(counter uint16) format.Tag {
	return format.Tag(s.offset + s.blockIndex(counter)*format.BlockSize + min(int(counter)&s.slots, tagPassBit))
}

func (s *sendReader) Read(from format.Tag, dst []format.WQE) (n int, next format.Tag) {
	position := uint16(s.slotIndex(from) + int(from&tagPassBit)*s.slots) // modulo two passes
	posted := int(uint16(s.record.LoadAcquire())-position) & (2*s.slots - 1)
	for dst = dst[:min(len(dst), posted)]; n < len(dst); {
		count := s.readFastPath(position, dst[n:])
		if count == 0 {
			dst[n].DataLayout, count = s.readSlowPath(position, &dst[n]), 1
		}
		n, position = n+count, position+uint16(count)
	}
	return n, s.tag(position)
}

// readFastPath decodes the leading fast-path WQEs without a fence into dst, and returns their number.
func (s *sendReader) readFastPath(counter uint16, dst []format.WQE) (n int) {
	if s.datagram {
		return 0
	}
	blocks, stride, link, tag := s.blocks, s.stride, s.link(counter), s.tag(counter)
	for position := s.blockIndex(counter); n < len(dst) && position < len(blocks); n, position = n+1, position+stride {
		w, b := &dst[n], &blocks[position]
		data := w.ReadFastPathHeader(b, link.Get()^s.encodeLink(position))
		if data == nil || !w.SetSingleSGE(data) {
			break
		}
		nextSegment := b[0][1].Get()
		w.Tag, w.Flags, w.Imm = tag, nextFlags.Flags[uint8(nextSegment>>32)&^linkFence], uint32(nextSegment)
		link, tag = &b[0][0], tag+format.Tag(stride*format.BlockSize)
	}
	return n
}

// readSlowPath decodes any WQE and returns the value for w.DataLayout.
func (s *sendReader) readSlowPath(counter uint16, w *format.WQE) format.DataLayout {
	wqe, link := s.slot(counter), s.link(counter).Get()
	nextSegment, units := wqe[0][1].Get(), int(link&format.MaxUnits)
	op, known := format.DecodeOpcode(uint8(link>>32) & 0x1f)
	w.Tag, w.Op, w.Imm = s.tag(counter), op, uint32(nextSegment)
	w.Flags = nextFlags.Flags[uint8(nextSegment>>32)&^linkFence|uint8(link)&linkFence]
	if !known || op == hw.OpSendInvalidate || units == 0 || units > len(wqe) ||
		link&^linkFence != s.encodeLink(s.blockIndex(counter))|format.EncodeOpcodeSize(op, units) {
		return format.Malformed
	}
	rest := wqe[1:units]
	if s.datagram {
		if len(rest) < destUnits {
			return format.Malformed
		}
		readDest((*format.AV)(rest), &w.Dest)
		rest = rest[destUnits:]
	}
	rest, ok := w.ReadRemoteSegments(rest)
	if !ok {
		return format.Malformed
	}
	return w.ReadData(rest)
}
