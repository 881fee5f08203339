package bench

import (
	"encoding/binary"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// A tag identifies a message when messages may be lost or must be verified. The top byte
// is the phase number. The low 24 bits are a per-QP sequence number, which wraps around.
type tag uint32

const tagNumberBits = 24

func firstTag(ph phase) tag { return tag(ph.Number) << tagNumberBits }

func (t tag) phase() uint8 { return uint8(t >> tagNumberBits) }

func (t tag) number() int64 { return int64(t & (1<<tagNumberBits - 1)) }

func (t tag) next() tag { return t&^(1<<tagNumberBits-1) | tag((t + 1).number()) }

// before reports whether t was sent earlier than u, in the same phase.
func (t tag) before(u tag) bool { return int32(t-u)<<(32-tagNumberBits) < 0 }

// fillSourceBuffers writes to the buffers that the device will read. Untouched memory
// can map to one shared zero page, which would make copies unrealistically fast.
func (w *worker) fillSourceBuffers() {
	sources := w.local
	if w.Test.op() == hw.OpRead {
		sources = w.target
	}
	for qpIndex := range sources.qpCount {
		for slot := range sources.slotCount {
			patternOf(qpIndex, uint32(slot)).fill(sources.slot(qpIndex, int64(slot), w.Size).Buf)
		}
	}
}

// prepareSends tags q's next n requests. With Verify it also assigns each its own
// buffers and content.
func (w *worker) prepareSends(q *qpState, n int) {
	for i := range n {
		wr := &q.sends[i]
		wr.Imm, q.nextTag = uint32(q.nextTag), q.nextTag.next()
		if !w.Verify {
			continue
		}
		request := q.posted + int64(i)
		wr.SGL[0] = w.local.slot(q.index, request, w.phase.Size)
		// The buffer of a read or an atomic starts as the complement of the expected data.
		switch buf := wr.SGL[0].Buf; wr.Op {
		case hw.OpFetchAdd:
			binary.NativeEndian.PutUint64(buf, ^uint64(request))
		case hw.OpRead:
			wr.Remote = q.remote.Add(w.target.offset(q.index, request))
			(^w.readPattern(q, request)).fill(buf)
		default:
			wr.Remote = q.remote.Add(w.target.offset(q.index, tag(wr.Imm).number()))
			patternOf(q.index, wr.Imm).fill(buf)
		}
	}
}

func (w *worker) readPattern(q *qpState, request int64) pattern {
	return patternOf(q.index, uint32(request%int64(w.target.slotCount)))
}

// verifyFetchedData checks the data of q's reads or atomics in [from, q.completed).
func (w *worker) verifyFetchedData(q *qpState, from int64) {
	for request := from; request < q.completed; request++ {
		buf := w.local.slot(q.index, request, w.phase.Size).Buf
		var err error
		if w.Test.op() == hw.OpRead {
			err = w.readPattern(q, request).verify(buf)
		} else if old := binary.NativeEndian.Uint64(buf); old != uint64(request) {
			err = fmt.Errorf("the counter was %d, expected %d", old, request)
		}
		w.failOnMismatch(q, request, err)
	}
}

// acceptTaggedMessage checks a received message, and reports whether to count it. On UC
// and UD, duplicate and late messages are not counted.
func (w *worker) acceptTaggedMessage(q *qpState, c *hw.Completion) bool {
	t := tag(c.Imm)
	switch {
	case t == q.expectedTag:
	case !w.isUnreliable():
		w.failOnMismatch(q, q.expectedTag.number(), fmt.Errorf("its immediate is %#x, expected %#x", c.Imm, uint32(q.expectedTag)))
	case t.phase() != w.phase.Number || t.before(q.expectedTag):
		return false
	}
	q.expectedTag = t.next()
	if w.role == echoer {
		q.nextTag = t
	}
	if w.Verify {
		w.failOnMismatch(q, t.number(), w.verifyReceivedData(q, c))
	}
	return !w.hasFailed
}

func (w *worker) verifyReceivedData(q *qpState, c *hw.Completion) error {
	size := w.headroom() + w.phase.Size
	if int(c.Len) != size {
		return fmt.Errorf("it has %d bytes, expected %d", c.Len, size)
	}
	slot := int64(q.nextRecv + q.consumedRecvs - 1)
	if c.Op == hw.OpRecvWriteImm {
		slot = tag(c.Imm).number()
	}
	return patternOf(q.index, c.Imm).verify(w.target.slot(q.index, slot, size).Buf[w.headroom():])
}

// failOnMismatch fails the run with an [ErrMismatch] for the message, unless err is nil.
func (w *worker) failOnMismatch(q *qpState, message int64, err error) {
	if err != nil {
		w.failOnError(fmt.Errorf("%w: %v %d on QP %d of %d: %w", ErrMismatch, w.Test.op(), message, q.index+1, w.QPs, err))
	}
}
