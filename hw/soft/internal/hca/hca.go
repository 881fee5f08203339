// Package hca is the device side of the software HCA. It checks keys, keeps QP states and
// writes CQEs. Its links move the bytes.
//
// A doorbell makes the QP's [Transport] fetch WQEs from the send ring (request.go) and
// transmit them. Polling makes each [Link] receive packets, which fill receive WQEs
// (responder.go) or access regions (remote_access.go). Completions are staged, and written
// to the CQ's ring before the lock is released (cq.go).
//
// An HCA is one state machine under one lock, with no goroutine of its own. The data path
// never waits for that lock: a doorbell that finds it held queues its QP for the holder,
// and a poll returns without work. Every method requires the lock unless its comment says
// otherwise.
package hca

import (
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/mpsc"
)

// Limits are those of every software HCA.
var Limits = hw.Limits{
	QPs:            MaxQPs,
	CQs:            1 << 16,
	MRs:            1 << 20,
	QueueDepth:     1 << 14,
	CQDepth:        1 << 22,
	SGEs:           format.MaxSegments,
	MaxInlineData:  512,
	MaxMessageSize: 1 << 30,
	MaxRDAtomic:    128,
}

// MaxQPs is the maximum number of QPs on one HCA. Their numbers are distinct modulo
// 2*MaxQPs.
const MaxQPs = 1 << 17

// batchSize is the maximum number of WQEs or CQEs that are decoded or encoded at once.
const batchSize = 64

// An HCA is a software host channel adapter. mu guards its fields, and all of its QPs, CQs,
// regions and links. It is acquired after every lock of package driver but KeyTable's.
type HCA struct {
	// Logger receives errors that no call can return. It needs no lock.
	Logger *slog.Logger
	// Faults are injected by every port's link. It is set before the first AddPort.
	Faults fault.Link
	// Prefetcher holds the address to which the next request is likely to be written. It
	// needs no lock.
	Prefetcher WritePrefetcher
	// Admin applies the settings for which a ring format has firmware commands. Initially
	// it is the device side itself.
	Admin format.Admin

	mu               sync.Mutex
	lockWaiterCount  atomic.Int32    // goroutines in Lock
	pendingDoorbells mpsc.Queue[*QP] // QPs whose doorbell was rung while mu was held

	links   []Link
	ports   []*Port
	qps     table[QP]
	regions table[Region]

	checksums bool // checksum offload is enabled

	ready  fifo.Queue[*QP] // QPs that Schedule has queued
	events fifo.Queue[hw.Event]
	timers timers

	captured captureQueue

	// Scratch space, which holds no state while mu is unlocked.
	window wqeWindow
	recvs  [batchSize]format.RecvWQE
	staged cqeBatch

	worked bool // since NextEvent last returned EventProgress
	asleep bool // a goroutine waits on wake
	wake   chan struct{}
	closed bool
}

// New returns an HCA with no ports.
func New(logger *slog.Logger) *HCA {
	epoch := time.Now()
	// The global source is ChaCha8, seeded by the kernel.
	return newHCA(logger, func() time.Duration { return time.Since(epoch) }, rand.Uint32N)
}

// NewSimulated returns an HCA whose clock and random numbers come from now and random. Its
// timers fire only when it is polled.
func NewSimulated(logger *slog.Logger, now func() time.Duration, random *rand.Rand) *HCA {
	h := newHCA(logger, now, random.Uint32N)
	h.timers.simulated = true
	return h
}

func newHCA(logger *slog.Logger, now func() time.Duration, randomBelow func(uint32) uint32) *HCA {
	h := &HCA{
		Logger:  logger,
		qps:     newTable[QP](24, randomBelow),
		regions: newTable[Region](32, randomBelow),
		timers:  timers{now: now},
		wake:    make(chan struct{}, 1),
	}
	h.Admin = admin{h}
	return h
}

// Lock acquires the HCA's lock.
func (h *HCA) Lock() {
	if !h.mu.TryLock() {
		h.lockWaiterCount.Inc()
		h.mu.Lock()
		h.lockWaiterCount.Dec()
	}
}

// YieldToLockWaiter yields if a goroutine waits for the lock. Unlock makes that goroutine
// runnable on the caller's processor, where a busy-polling caller would starve it.
func (h *HCA) YieldToLockWaiter() {
	if h.lockWaiterCount.Load() > 0 {
		runtime.Gosched()
	}
}

// Unlock publishes the staged CQEs, releases the lock, and processes the doorbells that
// were rung while it was held.
func (h *HCA) Unlock() {
	for {
		if h.staged.n > 0 {
			h.staged.publish()
		}
		h.mu.Unlock()
		if !h.pendingDoorbells.HasPending() || !h.mu.TryLock() {
			return
		}
		h.processDoorbells()
	}
}

func (h *HCA) processDoorbells() {
	for node := h.pendingDoorbells.Pop(); node != nil; node = h.pendingDoorbells.Pop() {
		q := node.Value
		q.doorbellPending.Store(false)
		q.processQueues()
	}
}

// Progress does a bounded amount of receive-side work, and reports whether there was any.
// It acquires the lock, and returns false at once if another goroutine holds it.
func (h *HCA) Progress() bool {
	if !h.mu.TryLock() {
		return false
	}
	worked := h.step()
	h.Unlock()
	return worked
}

func (h *HCA) step() (worked bool) {
	for _, link := range h.links {
		if link.Poll() {
			worked = true
		}
	}
	if h.ready.Len() > 0 {
		h.serveReady()
		worked = true
	}
	if len(h.timers.heap) > 0 && h.timers.shouldReadClock() {
		h.fireExpiredTimers()
	}
	if len(h.captured.frames) > 0 {
		h.deliverCaptured()
	}
	h.worked = h.worked || worked
	return worked
}

// readyPerStep bounds the scheduled QPs that one step serves.
const readyPerStep = 16

func (h *HCA) serveReady() {
	for range min(h.ready.Len(), readyPerStep) {
		q := h.ready.Pop()
		q.scheduled = false
		q.processQueues()
	}
}

// Close closes the links. Every QP must have been destroyed. It acquires the lock.
func (h *HCA) Close() {
	h.Lock()
	links := h.links
	h.links, h.closed = nil, true
	h.timers.stop()
	h.Unlock()
	for _, link := range links {
		link.Close()
	}
	h.Lock()
	h.deliverCaptured()
	h.Unlock()
	h.Wake()
}
