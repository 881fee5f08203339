package bench

import (
	"math"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
)

// A schedule is a worker's state in an open-loop phase. Requests are due at fixed
// intervals from the start, round-robin over the QPs, whether or not earlier requests
// have completed. Latency is measured from the due time, so a stall is included in the
// sample of every request that it delays (no coordinated omission).
type schedule struct {
	rate     float64 // requests per second; 0 in a closed loop
	total    int64   // requests in the phase
	dueCount int64   // requests whose due time has passed
	expired  bool    // the deadline has passed or every request is posted
}

// maxUnsentSamples limits how many distinct values recordUnsent records for a QP.
const maxUnsentSamples = 1024

func newSchedule(ph phase, qpCount int) schedule {
	s := schedule{rate: float64(ph.Rate)}
	total := float64(ph.Iterations) * float64(qpCount)
	if ph.Iterations == 0 {
		total = math.Ceil(float64(ph.Duration) * s.rate / 1e9)
	}
	s.total = int64(min(total, 1<<62))
	return s
}

// dueTime returns when the request with the given index is due, relative to the start.
func (s *schedule) dueTime(request int64) time.Duration {
	return time.Duration(math.Ceil(float64(request) * 1e9 / s.rate))
}

// countDue returns how many requests are due at time t after the start.
func (s *schedule) countDue(t time.Duration) int64 {
	return int64(min(float64(s.total), math.Floor(float64(t)*s.rate/1e9)+1))
}

// isPacing reports whether an open-loop phase is running, in which the driver must call
// postDueRequests as time passes.
func (w *worker) isPacing() bool { return w.schedule.rate > 0 && w.running }

// scheduledTime returns the due time of a request on q. request counts like q.posted.
func (w *worker) scheduledTime(q *qpState, request int64) time.Duration {
	return w.startTime + w.schedule.dueTime((request-q.phaseStart)*int64(len(w.qps))+int64(q.index))
}

// countBacklog returns how many of q's requests are due but not yet posted.
func (w *worker) countBacklog(q *qpState) int64 {
	qpCount := int64(len(w.qps))
	return (w.schedule.dueCount+qpCount-1-int64(q.index))/qpCount - (q.posted - q.phaseStart)
}

// postDueRequests posts the requests that have become due, and sets the alarm for the
// next. It finishes the phase once the schedule has expired and nothing is outstanding.
func (w *worker) postDueRequests() {
	if !w.isPacing() {
		return
	}
	s, now := &w.schedule, clock()
	if !s.expired {
		qpCount, from := int64(len(w.qps)), s.dueCount
		s.dueCount = s.countDue(now - w.startTime)
		for request := max(from, s.dueCount-qpCount); request < s.dueCount; request++ {
			w.postBacklog(&w.qps[request%qpCount])
		}
		s.expired = now >= w.deadline || w.counts.Sent == s.total
	}
	switch {
	case s.expired && w.counts.Completed+w.pingPong.lostCount == w.counts.Sent:
		w.recordUnsent(now)
		w.finishPhase(max(now, w.startTime+s.dueTime(s.dueCount)))
	case !s.expired && s.dueCount < s.total && w.alarm != nil:
		w.alarm.Set(epoch.Add(w.startTime + s.dueTime(s.dueCount)))
	}
}

// postBacklog posts as much of q's backlog as its send queue has free slots for.
func (w *worker) postBacklog(q *qpState) {
	for w.running && !w.schedule.expired {
		n := int(min(w.countBacklog(q), int64(min(len(q.sends), w.depth-q.inFlight()))))
		switch {
		case n <= 0:
			return
		case w.role == streamer:
			w.postSends(q, n, true, 0)
		case w.counts.Sent > w.counts.Completed+w.pingPong.lostCount:
			return // The previous ping is still outstanding.
		default:
			w.pingPong.lastPostTime = clock()
			w.postPing(q)
		}
	}
}

// recordPacedCompletions records a sample for each of q's requests in [from, q.completed).
func (w *worker) recordPacedCompletions(q *qpState, from int64) {
	w.counts.Completed += q.completed - from
	for now := w.cachedClock(); from < q.completed; from++ {
		hlog.Record(w.samples, now-w.scheduledTime(q, from), 1)
	}
}

// recordPacedRoundTrip records the ping's whole queueing delay plus its latency.
func (w *worker) recordPacedRoundTrip() {
	q, p := &w.qps[0], &w.pingPong
	hlog.Record(w.samples, p.lastPostTime-w.scheduledTime(q, q.posted-1)+w.toLatency(clock()-p.lastPostTime), 1)
	w.counts.Completed++
	p.hasResponse = false
	w.postBacklog(q)
}

// recordUnsent records how long each unposted request had been due when the phase
// finished. Omitting those requests would hide the highest latencies.
func (w *worker) recordUnsent(now time.Duration) {
	for i := range w.qps {
		q := &w.qps[i]
		n := w.countBacklog(q)
		w.counts.Unsent += n
		for done, step := int64(0), n/maxUnsentSamples+1; done < n; done += step {
			count := min(step, n-done)
			hlog.Record(w.samples, now-w.scheduledTime(q, q.posted+done+count/2), count)
		}
	}
}
