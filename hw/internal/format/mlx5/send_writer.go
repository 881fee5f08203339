package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

type sendWriter struct {
	units      []format.DataSegment16
	blocks     []format.WQEBB // aliases the same ring memory
	record     *format.Word
	doorbell   ring.Doorbell
	qpn        uint32
	destUnits  int
	gsi        bool
	head       uint16
	seqs       []uint16               // sequence number of the WQE that starts at each block
	wrapBuffer []format.DataSegment16 // staging buffer for a WQE that may wrap around the ring
}

// SendWriter returns the driver side of a send ring.
func (Format) SendWriter(r format.Ring, q format.SendQueue) format.SendWriter {
	return &sendWriter{
		units:     memutil.Slots[format.DataSegment16](r.Buf),
		blocks:    memutil.Slots[format.WQEBB](r.Buf),
		record:    format.WordAt(r.Record),
		doorbell:  r.Doorbell,
		qpn:       r.Num,
		destUnits: countDestUnits(q),
		gsi:       q.Type == hw.GSI,
		seqs:      make([]uint16, r.Slots),
	}
}

func (s *sendWriter) Seq(tag format.Tag) uint16 { return s.seqs[int(tag)&(len(s.seqs)-1)] }

func (s *sendWriter) Post(wrs []hw.SendWR, seq uint16) {
	var b *format.WQEBB
	for i := range wrs {
		wr, index := &wrs[i], int(s.head)&(len(s.blocks)-1)
		b, s.seqs[index] = &s.blocks[index], seq+uint16(i)
		if s.destUnits > 0 || !format.IsFastPathWR(wr) {
			s.postSlowPath(wr, s.units[index*blockUnits:])
			continue
		}
		data, opcodeSize := b.PutFastPathHeader(wr)
		data.PutData(&wr.SGL[0])
		putControl(&b[0], encodeControlWords(s.head, s.qpn)|opcodeSize, wr.Flags, format.EncodeFastPathImmediate(wr))
		s.head++ // One block, which cannot wrap.
	}
	s.record.StoreRelease(uint32(s.head))
	s.doorbell.Ring(uint64(b[0][0]))
}

// postSlowPath encodes wr at the start of rest, which extends to the end of the ring. A
// longer WQE wraps around to the start.
func (s *sendWriter) postSlowPath(wr *hw.SendWR, rest []format.DataSegment16) {
	var units int
	if len(rest) >= format.MaxUnits {
		units = s.encode(rest, wr)
	} else {
		if s.wrapBuffer == nil {
			s.wrapBuffer = make([]format.DataSegment16, format.MaxUnits)
		}
		units = s.encode(s.wrapBuffer, wr)
		n := copy(rest, s.wrapBuffer[:units])
		copy(s.units, s.wrapBuffer[n:units])
	}
	s.head += uint16(countBlocks(units))
}

func (s *sendWriter) encode(wqe []format.DataSegment16, wr *hw.SendWR) (units int) {
	if s.destUnits > 0 {
		putDest(wqe[1:][:s.destUnits], wr, s.gsi)
	}
	units = len(wqe) - len(format.PutData(format.PutRemoteSegments(wqe[1+s.destUnits:], wr), wr))
	putControl(&wqe[0], encodeControlWords(s.head, s.qpn)|format.EncodeOpcodeSize(wr.Op, units), wr.Flags, format.EncodeImmediate(wr))
	return units
}
