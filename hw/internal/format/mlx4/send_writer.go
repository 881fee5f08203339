package mlx4

import (
	"math/bits"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/ring"
)

type sendWriter struct {
	sendRing
	doorbell        ring.Doorbell
	headroomSlots   uint16
	head            uint16
	multiBlockCount int // slots that hold a WQE of more than one block, and so need restamping
	packetCount     int // packets built for a special QP; the offset from its initial PSN
}

// SendWriter returns the driver side of a send ring. It stamps every slot and sets its
// owner bit, which marks the slot as not posted during the first pass.
func (Format) SendWriter(r format.Ring, q format.SendQueue) format.SendWriter {
	s := &sendWriter{sendRing: newSendRing(r, q), doorbell: r.Doorbell, headroomSlots: uint16(countHeadroomSlots(r.Stride))}
	for block := range s.blocks {
		s.firstWord(block).StoreRelaxed(stamp)
		if block%s.stride == 0 {
			s.blocks[block][0][0].Set(ownerBit<<32 | uint64(min(s.stride*blockUnits, format.MaxUnits)))
		}
	}
	return s
}

// Seq returns tag, which is the WQE's counter, because each work request has one WQE.
func (s *sendWriter) Seq(tag format.Tag) uint16 { return uint16(tag) }

// Post has no doorbell record to update: the HCA may execute a WQE as soon as its owner
// bit is valid. Post therefore writes the WQEs with the inverted owner bit, and flips the
// bits after a release barrier, the first WQE's last.
func (s *sendWriter) Post(wrs []hw.SendWR, _ uint16) {
	start := s.head
	for rest := wrs; len(rest) > 0; {
		slotCount, owner := s.getContiguousSlots(s.head)
		invertedOwner := uint64(owner^ownerBit) << 32
		n := 1
		if format.IsFastPathWR(&rest[0]) && !s.queue.Type.IsDatagram() {
			n = s.putFastPath(rest[:min(slotCount, len(rest))], invertedOwner)
		} else {
			s.restamp(s.head + s.headroomSlots)
			s.putSlowPath(s.slot(s.head), &rest[0], invertedOwner)
		}
		s.head, rest = s.head+uint16(n), rest[n:]
	}
	s.doorbell.Release()

	const words = format.BlockSize / 4
	all, step := s.words, s.stride*words
	for n, index := len(wrs)-1, s.blockIndex(start)*words; n > 0; n-- {
		index = (index + step) & (len(all) - 1)
		all[index].XorRelaxed(ownerBit)
	}
	first := s.firstWord(s.blockIndex(start))
	first.StoreRelease(first.LoadRelaxed() ^ ownerBit)
	s.doorbell.Ring32(bits.ReverseBytes32(s.qpn << 8))
}

// putFastPath encodes the leading fast-path requests of wrs, which occupy one block and
// overwrite no stamp, and returns their number.
func (s *sendWriter) putFastPath(wrs []hw.SendWR, owner uint64) (n int) {
	// Restamp first: a long batch can reach the slots to be restamped and overwrite their size fields.
	for i := 0; s.multiBlockCount > 0 && i < len(wrs) && format.IsFastPathWR(&wrs[i]); i++ {
		s.restamp(s.head + uint16(i) + s.headroomSlots)
	}
	blocks, stride := s.blocks[s.blockIndex(s.head):], s.stride
	for index := 0; n < len(wrs) && format.IsFastPathWR(&wrs[n]); n, index = n+1, index+stride {
		wr, b := &wrs[n], &blocks[index]
		data, opcodeSize := b.PutFastPathHeader(wr)
		data.PutData(&wr.SGL[0])
		putControl(&b[0], owner|opcodeSize, wr.Flags, format.EncodeFastPathImmediate(wr))
	}
	return n
}

func (s *sendWriter) putSlowPath(wqe []format.DataSegment16, wr *hw.SendWR, owner uint64) {
	if s.queue.Type.IsSpecial() {
		s.putMLX(wqe, wr, owner)
	} else {
		rest := format.PutRemoteSegments(wqe[1:], wr)
		if s.queue.Type.IsDatagram() {
			putDest((*format.AV)(rest), wr.Dest)
			rest = rest[destUnits:]
		}
		units := putData(wqe, len(wqe)-len(rest), nil, wr)
		putControl(&wqe[0], owner|format.EncodeOpcodeSize(wr.Op, units), wr.Flags, format.EncodeImmediate(wr))
	}
	if int(wqe[0][0].Get()&format.MaxUnits) > blockUnits {
		s.multiBlockCount++
	}
}

// restamp stamps the blocks that the previous WQE in a slot overwrote, when the slot
// enters the headroom.
func (s *sendWriter) restamp(counter uint16) {
	block := s.blockIndex(counter)
	units := int(s.blocks[block][0][0].Get() & format.MaxUnits)
	if units <= blockUnits || s.firstWord(block+1).LoadRelaxed() == stamp {
		return
	}
	for i := 1; i*blockUnits < units; i++ {
		s.firstWord(block + i).StoreRelaxed(stamp)
	}
	s.multiBlockCount--
}
