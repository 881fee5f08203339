package bench

import (
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
)

// streamState is a worker's state in a bandwidth test.
type streamState struct {
	activeQPCount int           // QPs that have not finished
	now           time.Duration // the cached clock, or 0 if it is stale
}

// cachedClock reads the clock at most once per batch of completions or signaled post.
func (w *worker) cachedClock() time.Duration {
	if w.stream.now == 0 {
		w.stream.now = clock()
	}
	return w.stream.now
}

func (w *worker) startStream() {
	w.stream = streamState{activeQPCount: len(w.qps), now: w.startTime}
	for i := range w.qps {
		w.fillSendQueue(&w.qps[i])
	}
	w.stream.now = 0
}

// recordStreamCompletion counts n completed requests, and records the latency of the last,
// which is the signaled one.
func (w *worker) recordStreamCompletion(q *qpState, n int64, posted time.Duration) {
	w.counts.Completed += n
	hlog.Record(w.samples, w.cachedClock()-posted, 1)
	if q.remaining == 0 && q.inFlight() == 0 {
		w.finishQP()
	}
}

// fillSendQueue posts whole lists while q's send queue has free slots for them.
func (w *worker) fillSendQueue(q *qpState) {
	for q.remaining > 0 && !w.hasFailed {
		n := int(min(q.remaining, int64(len(q.sends))))
		if q.inFlight()+n > w.depth {
			return
		}
		if w.cachedClock() >= w.deadline {
			if q.unsignaled == 0 {
				w.stopPosting(q)
				return
			}
			q.remaining = int64(n) // Post one more list, whose completion covers the unsignaled requests.
		}
		q.remaining -= int64(n)
		w.postSends(q, n, q.remaining == 0, w.cachedClock())
		if q.unsignaled == 0 {
			w.stream.now = 0
		}
	}
}

// stopPosting posts no more on q in this phase. q's last request must have been signaled.
func (w *worker) stopPosting(q *qpState) {
	q.remaining = 0
	if q.inFlight() == 0 {
		w.finishQP()
	}
}

func (w *worker) finishQP() {
	if w.stream.activeQPCount--; w.stream.activeQPCount == 0 {
		w.finishPhase(w.cachedClock())
	}
}
