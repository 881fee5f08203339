// Package poller runs the worker goroutines that drive a device and poll its CQs.
//
// Each CQ has a [Slot] with a ready bit. In one pass, a worker reads the device's events
// and polls every target whose bit is set. An idle target clears its bit and arms its CQ,
// and a completion event sets the bit again. No worker owns a CQ: each polls all that are
// ready and skips those that are busy. When a handler blocks a worker, the watchdog
// therefore only has to start another worker.
package poller

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/panjf2000/ants/v2"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/readyset"
)

// Config describes a Pool.
type Config struct {
	Workers int
	Spin    time.Duration  // how long an idle worker busy-polls before it sleeps
	Event   func(hw.Event) // receives every event except completion and progress events
	Logger  *slog.Logger
}

// A Pool is the pollers of one device. mu and slots.mu are never held together, nor while
// a target is polled.
type Pool struct {
	Config
	device hw.Device
	tasks  *ants.Pool
	slots  slotTable
	ready  readyset.Set

	wake       chan struct{}
	stop       chan struct{}
	awakeCount atomic.Int32  // entries of workers that are not asleep; written under mu
	sleepCount atomic.Uint64 // times that a worker has gone to sleep; written under mu

	busyTime     atomic.Duration // spent in rounds that found work
	retiredCount atomic.Uint64   // workers that the watchdog has retired

	yieldCount      atomic.Uint64 // calls of Slot.Yield
	inlinePollCount atomic.Uint64 // calls of Slot.BeginInlinePoll

	// mu guards the remaining fields, and writes to isStopped.
	mu              sync.Mutex
	workers         []*worker // in service; an entry is nil while MaxBlocked prevents a replacement
	watchdog        *time.Timer
	isWatchdogArmed bool
	blockedCount    int // retired workers that have not exited
	isStopped       atomic.Bool
}

// Start starts polling device.
func Start(device hw.Device, cfg Config) (*Pool, error) {
	// The ants pool is unbounded, because the watchdog enforces MaxBlocked. ants would
	// recover a panic and leave the device's lock held, so panic again. The panics of
	// handlers are recovered before they reach ants.
	tasks, err := ants.NewPool(-1, ants.WithPanicHandler(func(reason any) { panic(reason) }))
	if err != nil {
		return nil, fmt.Errorf("start pollers: %w", err)
	}
	p := &Pool{
		Config:  cfg,
		device:  device,
		tasks:   tasks,
		wake:    make(chan struct{}, 1),
		stop:    make(chan struct{}),
		workers: make([]*worker, cfg.Workers),
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isWatchdogArmed = true
	p.watchdog = time.AfterFunc(watchdogPeriod, p.checkWorkers)
	for i := range p.workers {
		p.startWorker(i)
	}
	return p, nil
}

// startWorker starts a worker as p.workers[i]. The caller holds p.mu.
func (p *Pool) startWorker(i int) {
	p.workers[i] = &worker{pool: p}
	p.workers[i].heartbeat.Inc() // Allow a whole watchdogPeriod for the goroutine to start.
	p.awakeCount.Inc()
	if err := p.tasks.Submit(p.workers[i].run); err != nil {
		p.Logger.Error("start poller", "error", err)
	}
}

// AwakeCount returns the number of workers in service that are not asleep.
func (p *Pool) AwakeCount() int { return int(p.awakeCount.Load()) }

// Stats returns the time that workers have spent on work, how often one has gone to
// sleep, and how many the watchdog has retired.
func (p *Pool) Stats() (busyTime time.Duration, sleepCount, retiredCount uint64) {
	return p.busyTime.Load(), p.sleepCount.Load(), p.retiredCount.Load()
}

// wakeWorker wakes one worker or, if none sleeps, ends the next sleep immediately.
func (p *Pool) wakeWorker() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Stop stops the workers and waits for them, including any handler that they are running.
func (p *Pool) Stop() error {
	p.mu.Lock()
	p.isStopped.Store(true)
	p.watchdog.Stop()
	p.mu.Unlock()
	close(p.stop)
	return p.tasks.ReleaseContext(context.Background())
}
