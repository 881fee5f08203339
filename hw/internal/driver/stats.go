package driver

import (
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
)

// Statistics are non-atomic counters under the locks that posting and polling already hold.
// CQ.Stats sums them.

// sampleInterval is the number of posts per latency sample, which reads the clock twice.
const sampleInterval = 64

var epoch = time.Now()

// sendStats are a send queue's statistics. The queue's lock guards them.
type sendStats struct {
	requests, bytes uint64
	posts           uint8 // starts at random, so that short-lived QPs are sampled too

	// The request being timed. The poll that retires it clears timedAt.
	timed   uint32
	timedAt atomic.Duration // 0 if there is none
}

func newSendStats() sendStats { return sendStats{posts: uint8(rand.Uint32())} }

// countPost is called before a post of n requests. Every sampleInterval posts, it starts
// timing the last request.
func (s *sendQueue) countPost(n int) {
	if s.stats.posts++; s.stats.posts%sampleInterval == 0 {
		s.startTiming(n)
	}
}

func (s *sendQueue) startTiming(n int) {
	if s.stats.timedAt.Load() == 0 {
		s.stats.timed = s.head + uint32(n) - 1
		s.stats.timedAt.Store(time.Since(epoch))
	}
}

// finishTiming records a latency sample if the n requests retired from tail on include the
// timed one.
func (s *sendQueue) finishTiming(tail, n uint32, status hw.Status) {
	if int32(tail+n-s.stats.timed) <= 0 {
		return
	}
	if at := s.stats.timedAt.Swap(0); status == hw.Success {
		recordLatency(&s.cq.stats.Latency, time.Since(epoch)-at)
	}
}

func recordLatency(histogram *hw.Latencies, sample time.Duration) {
	bucket := bits.Len64(uint64((max(sample, 1) - 1) / histogram.Bound(0)))
	histogram.Counts[min(bucket, len(histogram.Counts)-1)]++
	histogram.Seconds += sample.Seconds()
}

// subtractRejectedBytes removes from the statistics the requests of a post that were
// recorded but not accepted.
func (s *sendQueue) subtractRejectedBytes(acceptedCount, recordedCount int) {
	for i := acceptedCount; i < recordedCount; i++ {
		s.stats.bytes -= uint64(s.slotsFrom(i)[0].length)
	}
}

// recvTotals stay in registers while consecutive receives are retired.
type recvTotals struct{ succeeded, bytes uint64 }

func (t recvTotals) with(c *hw.Completion, stats *hw.WorkStats) recvTotals {
	if c.Status != hw.Success {
		countFailure(stats, c.Status)
		return t
	}
	return recvTotals{t.succeeded + 1, t.bytes + uint64(c.Len)}
}

func (t recvTotals) addTo(stats *hw.WorkStats) {
	stats.Received += t.succeeded
	stats.ReceivedBytes += t.bytes
}

func countFailure(stats *hw.WorkStats, status hw.Status) {
	stats.Failed[min(status, hw.GeneralError)]++
}

// Stats implements [hw.CQ].
func (c *CQ) Stats() hw.WorkStats {
	c.mu.Lock()
	stats, qps := c.stats, slices.Collect(maps.Values(c.qps))
	c.mu.Unlock()
	// A QP's locks precede its CQs' in the lock order. A QP that closes meanwhile keeps its
	// counts.
	for _, q := range qps {
		unlock := q.lock()
		if s := &q.send; s.cq == c {
			stats.Posted += s.stats.requests
			stats.PostedBytes += s.stats.bytes
			stats.Sending += int(s.head - s.tail.Load())
		}
		if r := &q.recv; r.cq == c {
			stats.Receiving += int(r.head - r.tail.Load())
		}
		unlock()
	}
	return stats
}
