package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A Seq is the sequence number of a request in a send queue. It wraps.
type Seq uint32

// requester is the send side of a QP. As in hardware, a request is stored only in its WQE,
// which is decoded again whenever it is needed.
//
//	oldest ≤ cursor ≤ fetched
type requester struct {
	sendRing format.SendReader
	controls []format.Control // the Control of each fetched WQE, indexed by Seq
	oldest   Seq              // the first that has not completed
	cursor   Seq              // the one that Peek returns
	fetched  Seq              // the first that has not been fetched from sendRing
	fetchTag format.Tag
	portMTU  hw.MTU
	draining bool
	detached map[Seq][]byte // private buffers: see DetachBuffers
}

func (q *requester) slot(seq Seq) *format.Control { return &q.controls[int(seq)&(len(q.controls)-1)] }

// Oldest returns the number of the first request that has not completed.
func (q *QP) Oldest() Seq { return q.oldest }

// Cursor returns the number of the request that Peek returns.
func (q *QP) Cursor() Seq { return q.cursor }

// Rewind moves the cursor to a request that has not completed, or just past one that has
// been fetched. Transmit must not call it.
func (q *QP) Rewind(to Seq) { q.cursor = to }

// Complete completes, with success, every request before end. The cursor must have reached
// end.
func (q *QP) Complete(end Seq) {
	all := q.controls
	for seq := q.oldest; seq != end; seq++ {
		if s := &all[int(seq)&(len(all)-1)]; s.Flags&hw.Unsignaled == 0 {
			q.stageSendCompletion(s, hw.Success)
		}
	}
	if q.oldest = end; len(q.detached) > 0 {
		q.freeDetached()
	}
	if q.draining {
		q.checkDrained()
	}
}

// HasStartedSends reports whether a request has been fetched and has not completed.
func (q *QP) HasStartedSends() bool { return q.oldest != q.fetched }

func (q *QP) flushSends() {
	w := &q.hca.window
	for q.HasStartedSends() || q.readWQEs(q.fetched, w.wqes[:]) > 0 {
		q.stageSendCompletion(q.slot(q.oldest), hw.Flushed)
		q.oldest++
	}
	w.clear()
	q.cursor, q.draining, q.detached = q.oldest, false, nil
}

func (q *QP) stageSendCompletion(s *format.Control, status hw.Status) {
	c := q.SendCQ.stageOne(status != hw.Success)
	c.ID, c.QPN, c.Status, c.Op = uint64(s.Tag), q.Num, status, min(s.Op, hw.OpFetchAdd)
}

func (q *QP) checkDrained() {
	if !q.HasStartedSends() {
		q.draining = false
		if q.State == hw.StateSQD {
			q.hca.RaiseEvent(hw.EventQPDrained, uint32(q.Num))
		}
	}
}
