package bench

import (
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
)

// pingPongState is a worker's state in a latency test, which has one QP.
type pingPongState struct {
	hasResponse  bool // a response has arrived, and its sample is not yet recorded
	isLast       bool // no ping followed that response
	postDeferred bool // a post is waiting for a free send queue slot

	lostCount int64 // pings that exceeded lossTimeout

	// The clock is read after each post, while the message is in flight, so a sample
	// includes the cost of the next ping's post instead of its own. The last sample
	// has no next post, so firstPostCost is added to it.
	lastPostTime  time.Duration
	firstPostCost time.Duration

	// If plan.pollsLastByte: the last bytes of the target and the source buffer. They
	// count the phase's messages modulo 256.
	recvCounter, sendCounter *byte
}

func (w *worker) preparePingPong() {
	w.pingPong = pingPongState{}
	if size := w.phase.Size; w.pollsLastByte() {
		p := &w.pingPong
		p.recvCounter, p.sendCounter = &w.target.slot(0, 0, size).Buf[size-1], &w.local.slot(0, 0, size).Buf[size-1]
		*p.recvCounter = 0
	}
}

func (w *worker) startPings() {
	w.sendNextPing(&w.qps[0])
	w.pingPong.lastPostTime = clock()
	w.pingPong.firstPostCost = w.pingPong.lastPostTime - w.startTime
}

// pollLastByte reports whether the peer's next write has reached the target buffer, and
// if so continues the ping-pong. The driver must then call finishBatch.
func (w *worker) pollLastByte() bool {
	if counter := w.pingPong.recvCounter; counter == nil || *counter != byte(w.counts.Received+1) || w.hasFailed {
		return false
	}
	w.counts.Received++
	w.continuePingPong(&w.qps[0])
	return true
}

// continuePingPong handles a message from the peer, or the completion of a read or an
// atomic. It posts immediately, and leaves the sample to finishBatch.
func (w *worker) continuePingPong(q *qpState) {
	switch {
	case w.role == echoer:
		w.postPing(q)
	case w.isPacing():
		w.pingPong.hasResponse = true
	case w.running:
		w.pingPong.isLast = w.reachedPhaseLimit(q)
		if !w.pingPong.isLast {
			w.sendNextPing(q)
		}
		w.pingPong.hasResponse = true
	}
}

func (w *worker) reachedPhaseLimit(q *qpState) bool {
	return q.remaining == 0 || w.pingPong.lastPostTime >= w.deadline
}

func (w *worker) sendNextPing(q *qpState) {
	q.remaining--
	w.postPing(q)
}

// postPing posts one message. If the send queue is full, it defers the post to the next
// send completion.
func (w *worker) postPing(q *qpState) {
	p := &w.pingPong
	if p.postDeferred = q.inFlight() == w.TxDepth; p.postDeferred {
		return
	}
	if p.sendCounter != nil {
		*p.sendCounter = byte(w.counts.Sent + 1)
	}
	w.postSends(q, 1, false, 0)
}

func (w *worker) recordRoundTrip() {
	p, now := &w.pingPong, clock()
	sample := now - p.lastPostTime
	if p.isLast {
		sample += p.firstPostCost
	}
	hlog.Record(w.samples, w.toLatency(sample), 1)
	w.counts.Completed++
	p.lastPostTime, p.hasResponse = now, false
	if p.isLast {
		w.finishPhase(now)
	}
}

// toLatency returns the part of roundTrip that the test reports: all of it for a read or
// an atomic, and otherwise half.
func (w *worker) toLatency(roundTrip time.Duration) time.Duration {
	if w.isReadOrAtomic {
		return roundTrip
	}
	return roundTrip / 2
}

// expireOverduePing counts a ping that has exceeded lossTimeout as lost, and sends the next.
func (w *worker) expireOverduePing(now time.Duration) {
	q, p := &w.qps[0], &w.pingPong
	if p.postDeferred || w.counts.Sent == w.counts.Completed+p.lostCount || now-p.lastPostTime < lossTimeout(w.phase.Size) {
		return
	}
	p.lastPostTime = now
	q.expectedTag = q.nextTag
	p.lostCount++
	switch {
	case w.isPacing():
		w.postBacklog(q)
		w.postDueRequests()
	case w.reachedPhaseLimit(q):
		w.finishPhase(now)
	default:
		w.sendNextPing(q)
	}
}

// lossTimeout is how long a UC or UD message may take before it counts as lost:
// 100 ms plus its transfer time at 10 MB/s.
func lossTimeout(size int) time.Duration {
	return 100*time.Millisecond + time.Duration(size)*100*time.Nanosecond
}
