package mthca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/ring"
)

type sendWriter struct {
	sendRing
	doorbell ring.Doorbell
	head     uint16 // owned by Post: counter of the next WQE
	tail     uint16 // owned by Seq: counter of the first WQE that no CQE has covered
}

// SendWriter returns the driver side of a send ring. It links each slot to the next, so
// that the HCA can prefetch, and leaves linkValid clear.
func (Format) SendWriter(r format.Ring, q format.SendQueue) format.SendWriter {
	initRecord(r.Record, r.Num, recordSQ)
	s := &sendWriter{sendRing: newSendRing(r, q), doorbell: r.Doorbell}
	for slot := range uint16(s.slots) {
		s.link(slot).Set(s.encodeLink(s.blockIndex(slot)) &^ linkValid)
	}
	return s
}

// Seq returns the counter of the outstanding WQE at the byte offset tag.
func (s *sendWriter) Seq(tag format.Tag) uint16 {
	seq := s.tail + uint16((s.slotIndex(tag)-int(s.tail))&(s.slots-1))
	s.tail = seq + 1
	return seq
}

func (s *sendWriter) Post(wrs []hw.SendWR, _ uint16) {
	for len(wrs) > 0 {
		start, count := s.head, min(len(wrs), maxWQEsPerDoorbell)
		for rest := wrs[:count]; len(rest) > 0; {
			n := s.putFastPath(rest)
			if n == 0 {
				s.putSlowPath(&rest[0])
				n = 1
			}
			s.head, rest = s.head+uint16(n), rest[n:]
		}
		// A mem-free HCA reads only up to the record's counter, so this store also publishes the links.
		s.record.StoreRelease(uint32(s.head))
		s.doorbell.Ring(encodeSendDoorbell(s.qpn, start, count, s.link(start).Get()))
		wrs = wrs[count:]
	}
}

// putNextSegment writes the flags and immediate data to own, a WQE's next segment, and
// writes to into link, which is in the previous slot.
func putNextSegment(own *format.DataSegment16, link *format.BE64, to uint64, flags hw.SendFlags, imm uint32) {
	bits := uint64(nextFlags.Bits[flags])
	own[1].Set((bits&^linkFence|flagSend)<<32 | uint64(imm))
	link.Set(to | bits&linkFence)
}

// putFastPath encodes the leading fast-path requests of wrs, up to the end of the ring,
// and returns their number.
func (s *sendWriter) putFastPath(wrs []hw.SendWR) (n int) {
	if s.datagram {
		return 0
	}
	blocks, stride, link := s.blocks, s.stride, s.link(s.head)
	for index := s.blockIndex(s.head); n < len(wrs) && index < len(blocks) && format.IsFastPathWR(&wrs[n]); n, index = n+1, index+stride {
		wr, b := &wrs[n], &blocks[index]
		data, opcodeSize := b.PutFastPathHeader(wr)
		data.PutData(&wr.SGL[0])
		putNextSegment(&b[0], link, s.encodeLink(index)|opcodeSize, wr.Flags, format.EncodeFastPathImmediate(wr))
		link = &b[0][0]
	}
	return n
}

func (s *sendWriter) putSlowPath(wr *hw.SendWR) {
	wqe := s.slot(s.head)
	rest := format.PutRemoteSegments(wqe[1:], wr)
	if s.datagram {
		putDest((*format.AV)(rest), wr.Dest)
		rest = rest[destUnits:]
	}
	opcodeSize := format.EncodeOpcodeSize(wr.Op, len(wqe)-len(format.PutData(rest, wr)))
	putNextSegment(&wqe[0], s.link(s.head), s.encodeLink(s.blockIndex(s.head))|opcodeSize, wr.Flags, format.EncodeImmediate(wr))
}
