package driver

import (
	"fmt"
	"slices"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/spin"
	"github.com/dpeng/dpeng/ring"
)

var (
	errCQClosed = fmt.Errorf("CQ: %w", hw.ErrClosed)
	errCQFull   = fmt.Errorf("%w: the CQ has no free entry for more outstanding requests: poll it, or make it deeper", hw.ErrQueueFull)
)

// progressInterval is the number of polls after which progress is called even though the CQ
// has completions.
const progressInterval = 16

// A CQ is the driver's side of a completion queue. Each post reserves an entry, so the CQ
// cannot overrun. mu guards the fields that follow it.
type CQ struct {
	depth    uint32
	reserved atomic.Uint32 // total entries reserved for requests
	released ring.Word32   // total entries released; written under mu

	mu       spin.Mutex
	reader   format.CQReader // nil once closed
	progress func() bool
	polls    uint
	qps      map[hw.QPN]*QP
	last     *QP
	srqs     map[*SRQ]int    // the number of attached QPs that use each SRQ
	backlog  []hw.Completion // read from the ring before Poll
	stats    hw.WorkStats    // of completions, and of the posts of detached QPs
}

// NewCQ returns a CQ with depth entries. Poll calls progress, which runs the device and
// reports whether it did any work.
func NewCQ(reader format.CQReader, depth int, progress func() bool) *CQ {
	return &CQ{depth: uint32(depth), reader: reader, progress: progress, qps: map[hw.QPN]*QP{}, srqs: map[*SRQ]int{}}
}

// Poll implements [hw.CQ].
func (c *CQ) Poll(dst []hw.Completion) (n int, err error) {
	c.mu.Lock()
	switch {
	case c.reader == nil:
		err = errCQClosed
	case len(c.backlog) > 0:
		n = copy(dst, c.backlog)
		c.backlog = c.backlog[n:]
	default:
		// progress lets the device receive more messages. It runs only if the CQ is empty or
		// every progressInterval polls, so that the application can repost receives in time.
		n = c.reader.Read(dst)
		if c.polls++; (n == 0 || c.polls%progressInterval == 0) && c.progress() {
			n += c.reader.Read(dst[n:])
		}
		if n > 0 {
			c.resolveCompletions(dst[:n])
		}
	}
	c.mu.Unlock()
	return n, err
}

// resolveCompletions replaces tags with request IDs, and frees the work queue slots and CQ
// entries of the completed requests.
func (c *CQ) resolveCompletions(completions []hw.Completion) {
	var entryCount uint32
	for len(completions) > 0 {
		first := &completions[0]
		if c.last == nil || c.last.num != first.QPN {
			c.last = c.qps[first.QPN]
		}
		var n int
		switch q := c.last; {
		case !first.Op.IsRecv():
			n = 1
			entryCount += q.send.retire(first)
		case q.srq != nil:
			n = q.srq.retire(completions, q.recvFlags, &c.stats)
		default:
			n = q.recv.retire(completions, q.recvFlags)
			entryCount += uint32(n)
		}
		completions = completions[n:]
	}
	c.release(entryCount)
}

// reserve reserves entries for up to n requests, and returns how many.
func (c *CQ) reserve(n int) int {
	for {
		reserved := c.reserved.Load()
		reservedCount := min(n, int(int32(c.depth-(reserved-c.released.Load()))))
		if reservedCount <= 0 {
			return 0
		}
		if c.reserved.CompareAndSwap(reserved, reserved+uint32(reservedCount)) {
			return reservedCount
		}
	}
}

func (c *CQ) release(entryCount uint32) { c.released.StoreRelease(c.released.Load() + entryCount) }

// drain moves every CQE to the backlog, so that none in the ring names a queue
// that is about to be reset or freed.
func (c *CQ) drain() {
	for {
		c.backlog = slices.Grow(c.backlog, 64)
		spare := c.backlog[len(c.backlog):cap(c.backlog)]
		n := c.reader.Read(spare)
		if n == 0 {
			return
		}
		c.resolveCompletions(spare[:n])
		c.backlog = c.backlog[:len(c.backlog)+n]
	}
}

// Arm implements [hw.CQ].
func (c *CQ) Arm(solicitedOnly bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reader == nil {
		return errCQClosed
	}
	c.reader.Arm(solicitedOnly)
	return nil
}

// RecordEvent records that the device has raised a completion event for the CQ.
func (c *CQ) RecordEvent() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reader != nil {
		c.reader.RecordEvent()
	}
}

// Close drops the reference to the ring. No QP may still use the CQ.
func (c *CQ) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reader, c.backlog = nil, nil
}

// attach routes q's completions through c. It reserves entries for all of srq's depth,
// because a post to an SRQ cannot know which CQ will get the completion.
func (c *CQ) attach(q *QP, srq *SRQ) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if srq != nil {
		if c.srqs[srq] == 0 {
			if reservedCount := c.reserve(srq.depth); reservedCount < srq.depth {
				c.release(uint32(reservedCount))
				return fmt.Errorf("%w: the receive CQ has %d free entries, and the SRQ's depth is %d", hw.ErrLimit, reservedCount, srq.depth)
			}
		}
		c.srqs[srq]++
	}
	c.qps[q.num] = q
	return nil
}

func (c *CQ) detach(q *QP, srq *SRQ) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.qps[q.num] == q && q.send.cq == c {
		c.stats.Posted += q.send.stats.requests
		c.stats.PostedBytes += q.send.stats.bytes
	}
	delete(c.qps, q.num)
	c.last = nil
	if srq == nil {
		return
	}
	if c.srqs[srq]--; c.srqs[srq] == 0 {
		delete(c.srqs, srq)
		c.release(uint32(srq.depth))
	}
}
