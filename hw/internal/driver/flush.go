package driver

import (
	"github.com/dpeng/dpeng/hw"
)

// A PostErrorReporter is a writer that may reject a request that passed the driver's
// checks, as a libibverbs provider may.
type PostErrorReporter interface {
	// Rejected returns how many trailing requests of the last post were rejected, and why.
	Rejected() (int, error)
}

// countAccepted returns how many of a post's n requests the writer accepted, and the error
// for those that it rejected.
func countAccepted(r PostErrorReporter, n int, err error) (int, error) {
	if rejectedCount, cause := r.Rejected(); rejectedCount > 0 {
		return n - rejectedCount, cause
	}
	return n, err
}

// releaseRejected returns how many of the n work requests the provider accepted, and
// releases the CQ entries reserved for the rejected ones.
func (q *workQueue) releaseRejected(n int, err error) (int, error) {
	acceptedCount, err := countAccepted(q.errorReporter, n, err)
	if acceptedCount < n {
		q.cq.reserved.Sub(uint32(n - acceptedCount))
	}
	return acceptedCount, err
}

// Drain moves the QP's completions from the rings to the CQs' backlogs, where the device
// cannot discard them. They can still be polled.
func (q *QP) Drain() {
	for _, c := range [...]*CQ{q.send.cq, q.recv.cq} {
		c.mu.Lock()
		c.drain()
		c.mu.Unlock()
	}
}

// FlushAfterDeviceLoss flushes the outstanding requests of a QP whose device is lost, and
// makes later posts fail with cause. [CQ.DetachRing] must have been called on its CQs.
func (q *QP) FlushAfterDeviceLoss(cause error) {
	defer q.lock()()
	q.retireAll()
	q.send.postError, q.recv.postError = cause, cause
}

// retireAll retires the requests of a QP that the device no longer processes.
func (q *QP) retireAll() {
	q.send.retireAll(q.needsSoftwareFlush, func(i uint32) hw.Completion {
		request := q.send.posted[int(i)&(len(q.send.posted)-1)]
		return hw.Completion{ID: request.id, QPN: q.num, Op: request.op, Status: hw.Flushed}
	})
	q.send.stats.timedAt.Store(0)
	q.recv.retireAll(q.needsSoftwareFlush, func(i uint32) hw.Completion {
		return hw.Completion{ID: q.recv.ids[int(i)&(len(q.recv.ids)-1)], QPN: q.num, Op: hw.OpRecv, Status: hw.Flushed}
	})
}

// retireAll retires the requests that have no CQE. With needsSoftwareFlush they are
// reported as flushed. Otherwise they are unsignaled requests that succeeded.
func (q *workQueue) retireAll(needsSoftwareFlush bool, flushed func(request uint32) hw.Completion) {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	q.cq.drain()
	for i := q.tail.Load(); needsSoftwareFlush && i != q.head; i++ {
		q.cq.backlog = append(q.cq.backlog, flushed(i))
		countFailure(&q.cq.stats, hw.Flushed)
	}
	q.cq.release(q.head - q.tail.Load())
	q.head = 0
	q.tail.StoreRelease(0)
}

// HasBacklog reports whether completions wait for Poll outside the ring.
func (c *CQ) HasBacklog() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.backlog) > 0
}

// DetachRing moves the ring's CQEs to the backlog. The ring is never accessed again.
func (c *CQ) DetachRing() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drain()
	c.reader = detachedReader{}
}

type detachedReader struct{}

func (detachedReader) Read([]hw.Completion) int { return 0 }
func (detachedReader) Arm(bool)                 {}
func (detachedReader) RecordEvent()             {}
