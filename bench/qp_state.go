package bench

import (
	"math/bits"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// A poster is the part of a QP that a worker uses, at either API level.
type poster interface {
	PostSend([]hw.SendWR) (int, error)
	PostRecv([]hw.RecvWR) (int, error)
	Err() error
}

// A qpState is one QP and the state of its work queues. index is the ID of every work
// request on the QP: each queue completes in order, so counters identify the request.
type qpState struct {
	qp      poster
	index   int
	inBatch bool // the current batch has a completion for this QP

	// The send queue. posted and completed are not reset between phases.
	sends        []hw.SendWR // one post list, unsignaled except during postSends
	posted       int64
	completed    int64
	signalEvery  int
	unsignaled   int               // requests posted since the last signaled one
	signaled     []signaledRequest // a ring of the outstanding signaled requests
	signaledHead int               // the oldest entry; signaledAt masks both indexes
	signaledTail int               // the next free entry

	// The receive queue.
	recvs         []hw.RecvWR // two copies of the ring, so that a range that wraps is one slice
	nextRecv      int         // the first slot to repost; always 0 if the receives share a buffer
	consumedRecvs int         // receives to repost

	// The current phase.
	phaseStart  int64 // the value of posted when the phase began
	remaining   int64 // requests still to post
	nextTag     tag   // of the next message to send
	expectedTag tag   // of the next message to receive

	remote hw.Remote // the peer's target buffers
	dest   *hw.Dest  // UD only
}

// A signaledRequest is an outstanding request that will generate a completion.
type signaledRequest struct {
	requestCount int64 // the value of qpState.completed once it completes
	postTime     time.Duration
}

// allocateSignaledRing sizes q.signaled for depth outstanding requests.
func (q *qpState) allocateSignaledRing(depth int) {
	q.signaled = make([]signaledRequest, 1<<bits.Len(uint(depth)))
}

func (q *qpState) inFlight() int { return int(q.posted - q.completed) }

// postSends posts the first n requests of q.sends. It signals every signalEvery-th
// request and, if signalLast is set, the final one.
func (q *qpState) postSends(n int, signalLast bool, now time.Duration) error {
	wrs, firstNew := q.sends[:n], q.signaledTail
	i := q.signalEvery - 1 - q.unsignaled
	for ; i < n; i += q.signalEvery {
		q.signalRequest(i, now)
	}
	q.unsignaled = n - 1 - (i - q.signalEvery)
	if signalLast && q.unsignaled > 0 {
		q.signalRequest(n-1, now)
		q.unsignaled = 0
	}

	_, err := q.qp.PostSend(wrs)

	for ; firstNew < q.signaledTail; firstNew++ {
		wrs[q.signaledAt(firstNew).requestCount-q.posted-1].Flags |= hw.Unsignaled
	}
	q.posted += int64(n)
	return err
}

func (q *qpState) signalRequest(i int, now time.Duration) {
	q.sends[i].Flags &^= hw.Unsignaled
	*q.signaledAt(q.signaledTail) = signaledRequest{requestCount: q.posted + int64(i) + 1, postTime: now}
	q.signaledTail++
}

func (q *qpState) signaledAt(i int) *signaledRequest { return &q.signaled[i&(len(q.signaled)-1)] }

// completeOldest accounts for one send completion, and returns its request.
func (q *qpState) completeOldest() signaledRequest {
	m := *q.signaledAt(q.signaledHead)
	q.signaledHead++
	q.completed = m.requestCount
	return m
}

// repostRecvs reposts the consumed receives in one call. distinctBuffers means that
// each receive has its own buffer.
func (q *qpState) repostRecvs(distinctBuffers bool) error {
	if q.consumedRecvs == 0 {
		return nil
	}
	_, err := q.qp.PostRecv(q.recvs[q.nextRecv:][:q.consumedRecvs])
	if distinctBuffers {
		q.nextRecv = (q.nextRecv + q.consumedRecvs) % (len(q.recvs) / 2)
	}
	q.consumedRecvs = 0
	return err
}
