package bench

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// A worker implements every test for one endpoint. Its driver calls handleCompletion for
// each completion and then finishBatch, and serializes all other calls with those, so the
// worker has no lock. It does not allocate during a phase.
type worker struct {
	finished  chan struct{} // receives a value when the phase's local requests have completed
	failed    chan error    // receives the first failure
	alarm     *engine.Alarm // makes the driver call postDueRequests; nil if the driver polls
	hasFailed bool

	*plan
	role           role
	isReadOrAtomic bool
	tagMessages    bool // caches plan.needsTags
	local, target  buffers
	qps            []qpState
	batchQPs       []*qpState // the QPs with a completion in the current batch
	samples        *hdrhistogram.Histogram

	phase     phase
	depth     int // the limit of outstanding requests per QP at phase.Size
	running   bool
	counts    counts
	startTime time.Duration
	deadline  time.Duration
	stream    streamState
	pingPong  pingPongState
	schedule  schedule

	// counts.Completed and the time when checkTimeouts last saw it change.
	lastCompletedCount int64
	lastProgressTime   time.Duration
}

func newWorker() *worker {
	return &worker{finished: make(chan struct{}, 1), failed: make(chan error, 1)}
}

var epoch = time.Now()

// clock reads only the monotonic clock, at half the cost of [time.Now].
func clock() time.Duration { return time.Since(epoch) }

// setUp stores the connected QPs, and fills their receive queues.
func (w *worker) setUp(p *plan, r role, local, target buffers, qps []qpState) {
	w.plan, w.role, w.local, w.target, w.qps = p, r, local, target, qps
	w.isReadOrAtomic, w.tagMessages = p.Test.op().IsReadOrAtomic(), p.needsTags()
	w.batchQPs = make([]*qpState, 0, len(qps))
	w.samples = hlog.NewHistogram()
	w.fillSourceBuffers()
	for i := range qps {
		q := &qps[i]
		q.allocateSignaledRing(p.TxDepth)
		recvs := make([]hw.RecvWR, p.rxDepth())
		sges := make([]hw.SGE, len(recvs))
		for slot := range recvs {
			sges[slot] = target.slot(i, int64(slot), p.headroom()+p.Size)
			recvs[slot] = hw.RecvWR{ID: uint64(i), SGL: sges[slot%target.slotCount:][:1]}
		}
		q.recvs, q.consumedRecvs = slices.Repeat(recvs, 2), len(recvs)
		w.failOnError(q.repostRecvs(p.Verify))
	}
}

// preparePhase resets the per-phase state. The peer may send once it returns.
func (w *worker) preparePhase(ph phase) {
	w.phase, w.counts, w.schedule = ph, counts{}, schedule{}
	w.depth = w.depthAt(ph.Size)
	w.samples.Reset()
	list, signalEvery := w.batchSizes(ph.Size)
	for i := range w.qps {
		q := &w.qps[i]
		q.phaseStart, q.remaining = q.posted, cmp.Or(ph.Iterations, math.MaxInt64)
		q.nextTag, q.expectedTag = firstTag(ph), firstTag(ph)
		q.signalEvery, q.unsignaled = signalEvery, min(q.unsignaled, signalEvery-1)
		if w.role != passive {
			q.sends = w.buildPostList(q, list)
		}
	}
	w.preparePingPong()
}

func (w *worker) buildPostList(q *qpState, n int) []hw.SendWR {
	wr := hw.SendWR{
		ID: uint64(q.index), Op: w.opcode(), Flags: hw.Unsignaled,
		Remote: q.remote.Add(w.target.offset(q.index, 0)), Operand: 1, Dest: q.dest,
	}
	if w.phase.Size <= w.Inline {
		wr.Flags |= hw.Inline
	}
	wrs := make([]hw.SendWR, n)
	sges := slices.Repeat([]hw.SGE{w.local.slot(q.index, 0, w.phase.Size)}, n)
	for i := range wrs {
		wr.SGL = sges[i%w.local.slotCount:][:1]
		wrs[i] = wr
	}
	return wrs
}

// startPhase starts the clock and, if the role is an initiator, posts the first requests.
func (w *worker) startPhase() {
	w.running = true
	w.startTime = clock()
	w.lastCompletedCount, w.lastProgressTime = 0, w.startTime
	w.deadline = w.startTime + min(cmp.Or(w.phase.Duration, math.MaxInt64), math.MaxInt64-w.startTime)
	switch {
	case !w.role.isInitiator():
		w.finished <- struct{}{}
	case w.phase.Rate > 0:
		w.schedule = newSchedule(w.phase, len(w.qps))
		w.postDueRequests()
	case w.role == streamer:
		w.startStream()
	default:
		w.startPings()
	}
}

// stopPhase makes the phase finish as soon as the outstanding requests have completed.
func (w *worker) stopPhase() {
	w.deadline = 0
	w.postDueRequests()
}

// finishPhase notifies the session that the local requests have completed.
func (w *worker) finishPhase(now time.Duration) {
	w.running = false
	w.counts.Elapsed = now - w.startTime
	w.finished <- struct{}{}
}

// closePhase stops polling for the peer's messages, after both sides have finished.
func (w *worker) closePhase() { w.running, w.pingPong.recvCounter = false, nil }

// handleCompletion does the latency-critical work for c, and defers other work to finishBatch.
func (w *worker) handleCompletion(c *hw.Completion) {
	if c.Status != hw.Success || w.hasFailed {
		w.failOnError(c.Err())
		return
	}
	q := &w.qps[c.ID]
	if !q.inBatch {
		q.inBatch = true
		w.batchQPs = append(w.batchQPs, q)
	}
	if !c.Op.IsRecv() {
		w.handleSendCompletion(q)
		return
	}
	q.consumedRecvs++
	if w.tagMessages && !w.acceptTaggedMessage(q, c) {
		return
	}
	w.counts.Received++
	if w.role >= pinger {
		w.continuePingPong(q)
	}
}

func (w *worker) handleSendCompletion(q *qpState) {
	from := q.completed
	m := q.completeOldest()
	if w.Verify && w.isReadOrAtomic {
		w.verifyFetchedData(q, from)
	}
	switch {
	case w.role == streamer && w.isPacing():
		w.recordPacedCompletions(q, from)
	case w.role == streamer:
		w.recordStreamCompletion(q, q.completed-from, m.postTime)
	case w.isReadOrAtomic:
		w.continuePingPong(q)
	case w.pingPong.postDeferred:
		w.postPing(q)
	}
}

// finishBatch reposts receives, posts further requests and records a pending round trip,
// once for each batch of completions.
func (w *worker) finishBatch() {
	if w.hasFailed {
		return
	}
	for _, q := range w.batchQPs {
		q.inBatch = false
		w.failOnError(q.repostRecvs(w.Verify))
		if w.isPacing() {
			w.postBacklog(q)
		} else if w.role == streamer && w.running {
			w.fillSendQueue(q)
		}
	}
	w.batchQPs = w.batchQPs[:0]
	w.stream.now = 0
	switch {
	case w.isPacing():
		if w.pingPong.hasResponse {
			w.recordPacedRoundTrip()
		}
		w.postDueRequests()
	case w.pingPong.hasResponse:
		w.recordRoundTrip()
	}
}

// postSends posts q's next n requests.
func (w *worker) postSends(q *qpState, n int, signalLast bool, now time.Duration) {
	if w.tagMessages || w.Verify {
		w.prepareSends(q, n)
	}
	w.counts.Sent += int64(n)
	w.failOnError(q.postSends(n, signalLast, now))
}

// stallTimeout is how long a run may go without completing an operation.
const stallTimeout = 15 * time.Second

var errStalled = fmt.Errorf("no operation has completed for %v", stallTimeout)

// checkTimeouts detects a stall or a lost ping. The session calls it every tickInterval.
func (w *worker) checkTimeouts() {
	if !w.running || w.hasFailed || !w.role.isInitiator() {
		return
	}
	now := clock()
	if w.counts.Completed != w.lastCompletedCount {
		w.lastCompletedCount, w.lastProgressTime = w.counts.Completed, now
	}
	if now-w.lastProgressTime > stallTimeout {
		w.failOnError(errStalled)
	} else if w.role == pinger && w.isUnreliable() {
		w.expireOverduePing(now)
	}
}

// handleEvent fails the run if the asynchronous event is fatal.
func (w *worker) handleEvent(kind hw.EventKind) {
	switch kind {
	case hw.EventQPFatal, hw.EventQPRequestError, hw.EventQPAccessError, hw.EventPortDown:
		w.failOnError(fmt.Errorf("the device reports: %v", kind))
	}
}

// failOnError stops the worker and reports err, if it is the first non-nil error.
func (w *worker) failOnError(err error) {
	if err != nil && !w.hasFailed {
		w.hasFailed, w.running = true, false
		w.failed <- err
	}
}

// isOneSidedTarget reports whether the running phase gives this worker no completions.
func (w *worker) isOneSidedTarget() bool {
	return w.running && w.role == passive && len(w.qps[0].recvs) == 0
}

// needsPolling reports whether a completion or a polled write may arrive at any time.
func (w *worker) needsPolling() bool { return w.running && !w.isOneSidedTarget() }
