package formattest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// FuzzSendReader checks that, for any ring contents, the reader stays within each WQE and
// does not write to the ring.
func (s Subject) FuzzSendReader(f *testing.F) {
	queues := []format.SendQueue{
		NewSendQueue(hw.RC, wire.InfiniBand), NewSendQueue(hw.UD, wire.InfiniBand), NewSendQueue(hw.UD, wire.RoCEv1),
		NewSendQueue(hw.SMI, wire.InfiniBand), NewSendQueue(hw.GSI, wire.InfiniBand), NewSendQueue(hw.GSI, wire.RoCEv1), NewSendQueue(hw.GSI, wire.RoCEv2),
	}
	queues[1].Checksums = true
	s.Geometry.Slots = min(s.Geometry.Slots, 2048/s.Geometry.Stride)
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 8 * len(queues) {
		q := queues[i%len(queues)]
		r, wr := s.NewSendRing(q), s.newRandomSend(random, q, hw.QPSize{SendSGEs: 3, Inline: 80})
		if q.GetSource().Port.LinkLayer == hw.Ethernet {
			wr.Dest = s.NewDest(NewTaggedAddress(5))
		}
		r.Post(wr)
		f.Add(r.Buf, uint16(0), uint16(binary.BigEndian.Uint32(r.Record)), uint8(i))
		// The same WQE in the last slot, with that counter in mlx5's control segment.
		f.Add(slices.Concat(r.Buf[:1], []byte{0xff, 0xff}, r.Buf[3:]), uint16(math.MaxUint16), uint16(3), uint8(i))
	}

	f.Fuzz(func(t *testing.T, content []byte, counter, record uint16, kind uint8) {
		r := s.NewSendRing(queues[int(kind)%len(queues)])
		if s.TagIsOffset {
			counter = 0
		}
		copy(r.Buf, content[copy(r.Buf[int(counter)%r.Slots*r.Stride:], content):])
		binary.BigEndian.PutUint32(r.Record, uint32(record))
		before, start := bytes.Clone(r.Buf), r.Reader.FirstTag()+format.Tag(counter)
		r.Reader.IsValidDoorbell(uint64(counter)<<48 | uint64(record)<<8)

		var actual [8]format.WQE
		n, next := r.Reader.Read(start, actual[:])
		for _, w := range slices.Backward(actual[:n]) {
			wqeSize := int(uint16(next-w.Tag)) * r.Stride
			if s.TagIsOffset {
				wqeSize = r.Stride
			}
			if next == w.Tag || w.DataLayout != format.Malformed && w.Op.IsRecv() ||
				w.DataLayout == format.InlineData && len(w.Inline) >= wqeSize ||
				w.DataLayout == format.SGEList && (len(w.List) > format.MaxSegments || len(w.List)*format.UnitSize >= wqeSize) {
				t.Fatalf("a WQE of %d bytes decoded as %+v", wqeSize, w)
			}
			next = w.Tag
		}
		assert.Equal(t, "the first tag", next, start)
		assert.Equal(t, "the ring", r.Buf, before)
	})
}

// FuzzRecvReader checks the same properties as FuzzSendReader for receive rings and SRQs.
func (s Subject) FuzzRecvReader(f *testing.F) {
	geometry := s.SRQGeometry(3, 2)
	own, shared := NewRing(geometry, QPN), NewRing(geometry, QPN)
	wrs := []hw.RecvWR{fullRecv, shortRecv, emptyRecv}
	s.RecvWriter(own.Ring).Post(wrs)
	s.SRQWriter(shared.Ring).Post(wrs, make([]uint64, geometry.Slots))
	f.Add(own.Buf, uint16(3), false)
	f.Add(shared.Buf, uint16(3), true)
	f.Add(bytes.Repeat([]byte{0xff}, geometry.Size()), uint16(math.MaxUint16), true)

	f.Fuzz(func(t *testing.T, content []byte, record uint16, isShared bool) {
		r := NewRing(geometry, QPN)
		copy(r.Buf, content)
		binary.BigEndian.PutUint32(r.Record, uint32(record))
		before, reader := bytes.Clone(r.Buf), s.RecvReader(r.Ring)
		if isShared {
			reader = s.SRQReader(r.Ring)
		}
		var actual [9]format.RecvWQE
		var list [format.MaxSegments]format.Segment
		n := reader.Peek(actual[:])
		assert.Equal(t, "receives", n, min(len(actual), int(record)))
		for _, w := range actual[:n] {
			if length := reader.List(w.Tag, list[:]); length*format.UnitSize > r.Stride || list[0] != w.Segment {
				t.Fatalf("%+v has the list %+v", w, list[:length])
			}
		}
		reader.Consume(n)
		assert.Equal(t, "receives left", reader.Len(), int(record)-n)
		assert.Equal(t, "the ring", r.Buf, before)
	})
}

// FuzzCQReader checks that any bytes decode to valid hw.Completion values.
func (s Subject) FuzzCQReader(f *testing.F) {
	for _, c := range s.CQEs() {
		q := s.NewCQ(s.CQESize)
		q.write(c, 1)
		f.Add(q.Entry(0))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		q := s.NewCQ(s.CQESize)
		copy(q.Buf, content)
		actual := q.Read()
		assert.Equal(t, "the consumer record", int(binary.BigEndian.Uint32(q.Record)), len(actual))
		assert.Equal(t, "more entries than slots", len(actual) > q.Slots, false)
		for _, c := range actual {
			if c.QPN > format.Mask24 || c.SrcQPN > format.Mask24 || c.SL > 15 || c.Status > hw.GeneralError ||
				c.Flags&AllCsumsOK == hw.L4CsumOK || c.Flags != 0 && (c.Status != hw.Success || !c.Op.IsRecv()) {
				t.Fatalf("decoded as %+v", c)
			}
		}
	})
}

// FuzzFirmware checks that every command is either rejected or results in exactly one
// device call. The seed corpus is the commands that sendSeeds sends.
func FuzzFirmware(f *testing.F, c format.Commander, sendSeeds func(format.Admin) error) {
	var seeds Device
	assert.OK(f, sendSeeds(seeds.NewDriver(c)))
	for _, seed := range seeds.Commands {
		f.Add(seed.Op, seed.Modifier, seed.Mailbox)
		f.Add(seed.Op, seed.Modifier, seed.Mailbox[1:])
	}
	f.Fuzz(func(t *testing.T, op uint16, modifier uint32, mailbox []byte) {
		var d Device
		firmware := c.NewFirmware(&d)
		for _, seed := range seeds.Commands { // Populate the firmware's tables.
			seed.Mailbox = bytes.Clone(seed.Mailbox)
			assert.OK(t, firmware(seed))
		}
		err := firmware(format.Command{Op: op, Modifier: modifier, Mailbox: bytes.Clone(mailbox)})
		if calls := len(d.Calls) - len(seeds.Commands); (err != nil || calls != 1) && (!errors.Is(err, hw.ErrInvalid) || calls != 0) {
			t.Fatalf("%d calls, and the error %v", calls, err)
		}
	})
}
