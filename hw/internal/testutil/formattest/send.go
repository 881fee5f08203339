package formattest

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const checksumFlags = hw.FillIPCsum | hw.FillL4Csum

var remote = hw.Remote{Addr: 0x0102030405060708, RKey: RKey}

// Sends returns the work requests that every Reference has, by name.
func (s Subject) Sends() map[string]hw.SendWR {
	const operand = 0x1112131415161718
	sends := map[string]hw.SendWR{
		"send":            {Op: hw.OpSend, SGL: SGL(0, 8)},
		"send-imm":        {Op: hw.OpSendImm, SGL: SGL(0, 8), Imm: Imm},
		"write":           {Op: hw.OpWrite, SGL: SGL(0, 8), Remote: remote},
		"write-imm":       {Op: hw.OpWriteImm, SGL: SGL(0, 8), Remote: remote, Imm: Imm},
		"read":            {Op: hw.OpRead, SGL: SGL(0, 8), Remote: remote},
		"compare-swap":    {Op: hw.OpCompareSwap, SGL: SGL(0, 8), Remote: remote, Operand: operand, Compare: 0x2122232425262728},
		"fetch-add":       {Op: hw.OpFetchAdd, SGL: SGL(0, 8), Remote: remote, Operand: operand},
		"unsignaled":      {Flags: hw.Unsignaled, SGL: SGL(0, 8)},
		"solicited":       {Flags: hw.Solicited, SGL: SGL(0, 8)},
		"fenced":          {Flags: hw.Fence, SGL: SGL(0, 8)},
		"empty":           {SGL: SGL(0, 0)},
		"list":            {Op: hw.OpWrite, SGL: SGL(0, 1, 10, 2, 15, 0, 20, 3, 30, 4), Remote: remote},
		"inline-12":       {Flags: hw.Inline, SGL: SGL(0, 12)},
		"inline-13":       {Flags: hw.Inline, SGL: SGL(0, 13)},
		"inline-200":      {Op: hw.OpWrite, Flags: hw.Inline, SGL: SGL(0, 7, 7, 193), Remote: remote},
		"datagram":        {SGL: SGL(0, 8), Dest: s.NewDest(NewLocalAddress())},
		"datagram-global": {Op: hw.OpSendImm, Flags: hw.Inline, SGL: SGL(0, 12), Imm: Imm, Dest: s.NewDest(NewGlobalAddress())},
	}
	if !s.Limits().UnsupportedCaps.Has(hw.CapInvalidate) {
		sends["send-invalidate"] = hw.SendWR{Op: hw.OpSendInvalidate, SGL: SGL(0, 8), Remote: hw.Remote{RKey: RKey}}
	}
	return sends
}

// ChecksumSends returns the checksum offload work requests that every Reference has, by name.
func (s Subject) ChecksumSends() map[string]hw.SendWR {
	return map[string]hw.SendWR{
		"fill-ip": {Flags: hw.FillIPCsum, SGL: SGL(0, 8), Dest: s.NewDest(NewLocalAddress())},
		"fill-l4": {Flags: hw.FillL4Csum, SGL: SGL(0, 8), Dest: s.NewDest(NewLocalAddress())},
	}
}

// newQueueForWR returns the simplest send queue that accepts wr.
func newQueueForWR(wr hw.SendWR) format.SendQueue {
	switch {
	case wr.Dest == nil:
		return NewSendQueue(hw.RC, wire.InfiniBand)
	case getAddress(wr.Dest).Ethernet:
		return NewSendQueue(hw.UD, wire.RoCEv1)
	}
	q := NewSendQueue(hw.UD, wire.InfiniBand)
	q.Checksums = wr.Flags&checksumFlags != 0
	return q
}

// A SendRing is both sides of a send ring.
type SendRing struct {
	Ring
	Writer format.SendWriter
	Reader format.SendReader
}

// NewSendRing returns a send ring with s.Geometry.
func (s Subject) NewSendRing(q format.SendQueue) SendRing {
	r := NewRing(s.Geometry, QPN)
	r.Offset = s.Offset
	return SendRing{r, s.SendWriter(r.Ring, q), s.SendReader(r.Ring, q)}
}

// Post posts wrs as one batch.
func (r SendRing) Post(wrs ...hw.SendWR) { r.Writer.Post(wrs, 0) }

// ReadOne checks that the ring holds exactly one WQE from the tag start on, and returns it.
func (r SendRing) ReadOne(tb testing.TB, start format.Tag) *format.WQE {
	tb.Helper()
	var actual [2]format.WQE
	n, _ := r.Reader.Read(start, actual[:])
	assert.Equal(tb, "WQEs read", n, 1)
	return &actual[0]
}

// TestSends posts each of sends after counter filler WQEs. It compares the WQE with
// ref[NAME], the doorbell with ref["doorbell/NAME"], and the decoded WQE with the work
// request. If extraCheck is not nil, it is called with the ring.
func (s Subject) TestSends(t *testing.T, ref Reference, sends map[string]hw.SendWR, counter uint16, extraCheck func(*testing.T, string, SendRing)) {
	for name, wr := range sends {
		t.Run(name, func(t *testing.T) {
			r := s.NewSendRing(newQueueForWR(wr))
			filler := slices.Repeat([]hw.SendWR{{Dest: wr.Dest}}, r.Slots/2)
			for remaining := int(counter); remaining > 0; remaining -= len(filler) {
				r.Post(filler[:min(remaining, len(filler))]...)
			}
			r.Post(wr)
			start := int(counter) % r.Slots * r.Stride
			ref.Expect(t, name, slices.Concat(r.Buf[start:], r.Buf[:start]))
			ref.Expect(t, "doorbell/"+name, r.Register)
			if extraCheck != nil {
				extraCheck(t, name, r)
			}

			other, doorbell := r.Ring.Ring, binary.NativeEndian.Uint64(r.Register)
			other.Num++
			assert.Equal(t, "Accepts for this QP and for another",
				[]bool{r.Reader.IsValidDoorbell(doorbell), s.SendReader(other, newQueueForWR(wr)).IsValidDoorbell(doorbell)}, []bool{true, false})
			ExpectWQE(t, r.ReadOne(t, r.Reader.FirstTag()+format.Tag(counter)), wr)
		})
	}
}

// ExpectWQE fails the test unless w is the decoded form of wr.
func ExpectWQE(tb testing.TB, w *format.WQE, wr hw.SendWR) {
	tb.Helper()
	assert.Equal(tb, "malformed", w.DataLayout == format.Malformed, false)
	assert.Equal(tb, "opcode and flags", []any{w.Op, w.Flags &^ hw.Inline}, []any{wr.Op, wr.Flags &^ hw.Inline})
	switch wr.Op {
	case hw.OpSendImm, hw.OpWriteImm:
		assert.Equal(tb, "immediate", w.Imm, wr.Imm)
	case hw.OpSendInvalidate:
		assert.Equal(tb, "key", hw.Key(w.Imm), wr.Remote.RKey)
	case hw.OpCompareSwap, hw.OpFetchAdd:
		assert.Equal(tb, "operands", []uint64{w.Operand, w.Compare}, []uint64{wr.Operand, wr.Compare})
	}
	if !wr.Op.IsSend() {
		assert.Equal(tb, "remote address", w.Remote, wr.Remote)
	}
	if d := wr.Dest; d != nil {
		actual, expected := w.Dest.Address, getAddress(d)
		if actual.Port == 0 { // Not every format encodes the port and the PD.
			expected.Port, expected.PD = 0, 0
		}
		assert.Equal(tb, "destination", []any{actual, w.Dest.QPN, w.Dest.QKey}, []any{expected, d.QPN, d.QKey})
	}

	var list []format.Segment
	var inline []byte
	switch w.DataLayout {
	case format.InlineData:
		inline = w.Inline
	case format.SingleSGE:
		list = append(list, w.Segment)
	default:
		for i := range w.List {
			list = append(list, w.List[i].Data())
		}
	}
	var expected []byte
	if wr.Flags&hw.Inline != 0 {
		for _, sge := range wr.SGL {
			expected = append(expected, sge.Buf...)
		}
		wr.SGL = nil
	}
	assert.Equal(tb, "inline data", inline, expected)
	assert.Equal(tb, "list", list, toSegments(wr.SGL))
}

// newRandomSend returns a work request that is valid for q and size, often of the maximum size.
func (s Subject) newRandomSend(random *rand.Rand, q format.SendQueue, size hw.QPSize) (wr hw.SendWR) {
	randomUpTo := func(limit int) int { return min(random.IntN(limit+limit/2+2), limit) }
	for wr.Op = hw.OpRecv; !q.Type.Supports(wr.Op) || wr.Op == hw.OpSendInvalidate && s.Limits().UnsupportedCaps.Has(hw.CapInvalidate); {
		wr.Op = hw.Opcode(random.IntN(int(hw.OpRecv)))
	}
	flags := hw.Unsignaled | hw.Solicited | hw.Inline
	if q.Checksums {
		flags |= checksumFlags
	}
	if !q.Type.IsSpecial() {
		flags |= hw.Fence
	}
	if wr.Op.IsReadOrAtomic() {
		flags &^= hw.Inline
	}
	wr.Flags, wr.Imm, wr.Remote, wr.Operand = hw.SendFlags(random.Uint32())&flags, random.Uint32(), remote, random.Uint64()
	if q.Type.IsDatagram() {
		wr.Dest = s.NewDest([]format.Address{NewLocalAddress(), NewGlobalAddress()}[random.IntN(2)])
	}
	for remaining, entries := randomUpTo(size.Inline), randomUpTo(size.SendSGEs); entries > 0; entries-- {
		n := randomUpTo(remaining)
		wr.SGL, remaining = append(wr.SGL, SGL(random.IntN(256), n)...), remaining-n
	}
	if wr.Op.IsAtomic() {
		wr.SGL = SGL(0, 8)
	}
	return wr
}

// TestBatches posts random batches over several passes, for many QP sizes, and checks that
// every work request decodes correctly.
func (s Subject) TestBatches(t *testing.T) {
	offloading := NewSendQueue(hw.UD, wire.InfiniBand)
	offloading.Checksums = true
	for _, q := range []format.SendQueue{NewSendQueue(hw.RC, wire.InfiniBand), NewSendQueue(hw.UC, wire.InfiniBand), offloading, NewSendQueue(hw.GSI, wire.InfiniBand)} {
		t.Run(fmt.Sprint(q.Type), func(t *testing.T) {
			random := rand.New(rand.NewPCG(1, 1))
			for inline := 1; inline <= 512; inline += 1 + random.IntN(12) {
				size := hw.QPSize{SendDepth: 1 << random.IntN(4), SendSGEs: 1 + random.IntN(min(inline/8+1, format.MaxSegments)), Inline: inline}
				s.Geometry = assert.Must(s.SendGeometry(q, size))(t)
				s.Offset, _ = s.RingOffsets(s.Geometry, s.RecvGeometry(3, 1))
				s.runBatches(t, random, q, size)
			}
		})
	}
}

func (s Subject) runBatches(t *testing.T, random *rand.Rand, q format.SendQueue, size hw.QPSize) {
	r := s.NewSendRing(q)
	start, actual := r.Reader.FirstTag(), make([]format.WQE, size.SendDepth+1)
	for seq := 0; seq < min(3*r.Slots, 100); {
		wrs := make([]hw.SendWR, min(1+random.IntN(2*size.SendDepth), size.SendDepth))
		for i := range wrs {
			wrs[i] = s.newRandomSend(random, q, size)
		}
		r.Writer.Post(wrs, uint16(seq))
		var n int
		n, start = r.Reader.Read(start, actual)
		assert.Equal(t, "WQEs read", n, len(wrs))
		for i, wr := range wrs {
			ExpectWQE(t, &actual[i], wr)
			assert.Equal(t, "Seq", r.Writer.Seq(actual[i].Tag), uint16(seq))
			seq++
		}
	}
}

// TestLimits checks that SendGeometry rejects oversized queues.
func (s Subject) TestLimits(t *testing.T) {
	for _, size := range []hw.QPSize{{SendDepth: 1<<15 + 1, SendSGEs: 1}, {SendDepth: 1, SendSGEs: 1, Inline: 1024}} {
		assert.Error(t, assert.Err(s.SendGeometry(format.SendQueue{Type: hw.RC}, size)), hw.ErrLimit, "supports at most")
	}
}
