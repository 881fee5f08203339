package driver

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/spin"
	"github.com/dpeng/dpeng/ring"
)

// workQueue is the accounting that send and receive queues share. Requests are
// numbered in the order of posting.
type workQueue struct {
	cq      *CQ
	depth   int
	maxSGEs int
	errFull error

	mu            spin.Mutex        // guards the next three fields, and the writer
	errorReporter PostErrorReporter // the writer, if it implements the interface
	postError     error             // if not nil, every post fails with it
	head          uint32            // requests posted

	tail ring.Word32 // requests retired; written under cq.mu
}

// countFreeSlots returns how many of n requests fit in the queue, and an error if not all
// do.
func (q *workQueue) countFreeSlots(n int) (int, error) {
	if q.postError != nil {
		return 0, q.postError
	}
	if freeSlotCount := q.depth - int(q.head-q.tail.Load()); freeSlotCount < n {
		return freeSlotCount, q.errFull
	}
	return n, nil
}

// reserveCQEntries reserves CQ entries for n requests. It returns how many may be posted,
// and errCQFull if that is fewer than n, otherwise err.
func (q *workQueue) reserveCQEntries(n int, err error) (int, error) {
	if reservedCount := q.cq.reserve(n); reservedCount < n {
		return reservedCount, errCQFull
	}
	return n, err
}

// measureSGL returns the total length of sgl, and whether it has at most maxSGEs entries
// and limit bytes.
func measureSGL(sgl []hw.SGE, maxSGEs, limit int) (length int, ok bool) {
	for i := range sgl {
		length += len(sgl[i].Buf)
	}
	return length, len(sgl) <= maxSGEs && length <= limit
}

// newSGLError returns the error for an sgl that measureSGL rejected.
func newSGLError(sgl []hw.SGE, maxSGEs, limit int) error {
	if len(sgl) > maxSGEs {
		return fmt.Errorf("%w: %d SGEs, and the queue was created for at most %d", hw.ErrLimit, len(sgl), maxSGEs)
	}
	length, _ := measureSGL(sgl, maxSGEs, limit)
	return fmt.Errorf("%w: a message of %d bytes, and the device supports at most %d", hw.ErrLimit, length, limit)
}
