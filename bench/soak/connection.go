package soak

import (
	"cmp"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/hw"
)

const (
	maxRounds = 1024 // per connection
	sendSGEs  = 3
	recvSGEs  = 2
)

// A connectionID identifies a connection among all those of a soak, and seeds its requests.
type connectionID struct {
	Seed       uint64
	From, To   int // the initiator's and the target's index in Config.Peers
	Index      int // of the connection slot in its link
	Generation uint64
}

func (id connectionID) newRandom() *rand.Rand {
	return rand.New(rand.NewPCG(id.Seed+uint64(id.From)<<48+uint64(id.To)<<32+uint64(id.Index)<<16, id.Generation))
}

// A connection is one side of an RC QP pair and its auxiliary QP pair, from creation to
// close. An actor handles its completions on a poller, and the slot's goroutine opens,
// monitors and closes it.
//
// mu guards the fields below it. It is acquired before node.mu.
type connection struct {
	node      *node
	link      *link
	role      role
	id        connectionID
	createdAt time.Time

	roundCount    int  // rounds to run
	closeInFlight bool // close without waiting for the last round
	onHeap        bool // the memory comes from Register instead of Alloc

	cq            *cq.CQ
	rc            *qp.QP
	memory        hw.MR
	invalidateKey hw.Key // of a region of the target that the initiator invalidates
	remote        address
	closers       []func() error

	stopped chan struct{} // closed when stopping is set
	drained chan struct{} // receives a value when stopping is set and no request is outstanding

	mu                 sync.Mutex
	round              round
	aux                auxQP
	trackers           [queueCount]requestTracker
	pendingCompletions int // until the round can be verified
	postedAt           time.Time
	samples            []time.Duration
	sends              []hw.SendWR
	recvs              []hw.RecvWR
	sges               []hw.SGE
	completionCount    uint64
	flushedCount       uint64
	stopping           bool
	failure            *Failure // the first failure
	disconnect         *Failure // the first error that a flap or the peer's close can explain
}

func (n *node) newConnection(link *link, side role, id connectionID) *connection {
	random := id.newRandom()
	c := &connection{
		node: n, link: link, role: side, id: id, createdAt: time.Now(),
		roundCount: 1 + logUniform(random, maxRounds), closeInFlight: random.IntN(4) == 0, onHeap: random.IntN(4) == int(side),
		stopped: make(chan struct{}), drained: make(chan struct{}, 1),
		round: round{key: random.Uint64(), caps: link.caps(), maxSize: n.Size, bufferSize: n.bufferSize(), patterns: n.patterns},
	}
	c.aux = auxQP{connection: c, key: random.Uint64(), typ: hw.UC + hw.QPType(random.IntN(2))}
	return c
}

func (c *connection) receive(ctx actor.Context) {
	batch, ok := ctx.Message().(*cq.Batch)
	if !ok {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for wc := batch.Next(); wc != nil; wc = batch.Next() {
		for range c.deliveryCount(wc) {
			c.handleCompletion(wc, now)
		}
	}
	if c.stopping && c.firstBusyTracker() == nil && len(c.drained) == 0 {
		c.drained <- struct{}{}
	}
}

func (c *connection) handleCompletion(wc *hw.Completion, now time.Time) {
	c.completionCount++
	queue := wc.ID >> queueShift % queueCount
	tracker := &c.trackers[queue]
	r, failure := tracker.completeRequest(wc)
	c.fail(failure)
	switch {
	case r == nil:
	case wc.Status != hw.Success:
		c.flushedCount++
		c.handleErrorStatus(wc.Status, tracker.newFailure(tracker.completed-1, Error, "%v", wc.Status))
	case queue == auxRecv:
		c.aux.handleRecv(wc)
	case queue == auxSend:
		c.aux.sent++
		c.advanceRound()
	default:
		c.fail(tracker.verifyCompletion(wc, r))
		if queue == rcSend && c.role == initiator {
			c.samples = append(c.samples, now.Sub(c.postedAt))
		}
		if r.endsRound {
			c.advanceRound()
		}
	}
}

// handleErrorStatus classifies the error completion that f describes. Flushed and
// RetryExceeded are a disconnect, or expected if c is stopping. Any other status is a failure.
func (c *connection) handleErrorStatus(status hw.Status, f *Failure) {
	switch {
	case status != hw.Flushed && status != hw.RetryExceeded:
		c.fail(f)
	case !c.stopping:
		c.disconnect = c.addContext(f)
		c.stop()
	}
}

// fail stops the connection and records f, unless f is nil. The first failure is kept,
// except that a Loss found by the flush replaces a Stall. The caller holds c.mu.
func (c *connection) fail(f *Failure) {
	if f != nil && (c.failure == nil || c.failure.Kind == Stall && f.Kind == Loss) {
		c.failure = c.addContext(f)
		c.stop()
	}
}

// failOnError is fail for the error of an API call.
func (c *connection) failOnError(err error) {
	if err != nil {
		c.fail(&Failure{Kind: Error, Detail: err.Error()})
	}
}

// addContext fills in the host, connection, round and QP of f, and appends the device's
// cause for each QP that has failed.
func (c *connection) addContext(f *Failure) *Failure {
	n := c.node
	f.Host, f.Seed, f.From, f.To = n.name(n.local.Index), c.id.Seed, n.name(c.id.From), n.name(c.id.To)
	f.Connection, f.Generation, f.Round, f.QP = c.id.Index, c.id.Generation, c.round.number, cmp.Or(f.QP, uint32(c.trackers[rcSend].qp))
	for _, q := range []*qp.QP{c.rc, c.aux.qp} {
		if q != nil && q.Err() != nil {
			f.Detail += "; " + q.Err().Error()
		}
	}
	return f
}

// stop prevents further posts. The caller holds c.mu.
func (c *connection) stop() {
	if !c.stopping {
		c.stopping = true
		close(c.stopped)
	}
}

// firstBusyTracker returns the first tracker with an outstanding request, or nil. The caller
// holds c.mu.
func (c *connection) firstBusyTracker() *requestTracker {
	for i := range c.trackers {
		if c.trackers[i].outstanding() > 0 {
			return &c.trackers[i]
		}
	}
	return nil
}

func (c *connection) withLock(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}
