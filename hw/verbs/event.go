//go:build verbs && cgo

package verbs

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/fifo"
)

const (
	// maxEvents bounds the queue of a program that never calls NextEvent.
	maxEvents = 1 << 18
	// callsPerDrain is the number of NextEvent calls per direct read of the completion
	// channel. While every processor is busy, Go checks its netpoller only every 10 ms.
	callsPerDrain = 32
)

// events queues the kernel's events for NextEvent. mu guards queue, and is a leaf lock.
type events struct {
	completions, async *watcher
	wake               chan struct{}
	pending            atomic.Bool
	calls              atomic.Uint32

	mu    sync.Mutex
	queue fifo.Queue[hw.Event]
}

func (d *device) startWatchers() (err error) {
	e := &d.events
	e.wake = make(chan struct{}, 1)
	if e.completions, err = startWatcher(d.context.ChannelFD(), d.readCompletions); err != nil {
		return err
	}
	if e.async, err = startWatcher(d.context.AsyncFD(), d.readAsync); err != nil {
		return err
	}
	d.monitor.Go(d.watchForLoss)
	return nil
}

func (e *events) stop() {
	e.completions.stop()
	e.async.stop()
	trySignal(e.wake)
}

func (d *device) readCompletions() {
	for num, ok := d.context.NextCompletion(); ok; num, ok = d.context.NextCompletion() {
		if c := d.cqs.get(num); c != nil {
			c.driver.RecordEvent()
			c.raiseCompletionEvent()
		}
	}
}

func (d *device) readAsync() {
	for {
		switch event, err := d.context.NextAsync(); {
		case err != nil:
			d.markLost(err)
		case event.Kind == hw.EventNone:
			return
		case event.Kind == hw.EventQPLastWQE:
			if q := d.qps.get(hw.QPN(event.Num)); q != nil {
				q.handleLastWQE()
			}
		case event.Kind.OfPort():
			d.ports[event.Num-1].invalidateCache()
			fallthrough
		default:
			d.raiseEvent(event.Kind, event.Num)
		}
	}
}

func (d *device) raiseEvent(kind hw.EventKind, num uint32) {
	e := &d.events
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.queue.Len() >= maxEvents && kind != hw.EventCompletion {
		d.logger.Warn("event dropped: the queue is full because NextEvent is not being called", "kind", kind, "num", num)
		return
	}
	e.queue.Push(hw.Event{Kind: kind, Num: num})
	e.pending.Store(true)
	trySignal(e.wake)
}

// trySignal sends to c unless its buffer is full.
func trySignal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (d *device) NextEvent() (event hw.Event) {
	e := &d.events
	if e.calls.Inc()%callsPerDrain == 0 {
		e.completions.drainNow()
	}
	if !e.pending.Load() {
		return event
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.queue.Len() > 0 {
		event = e.queue.Pop()
	}
	e.pending.Store(e.queue.Len() > 0)
	return event
}

func (d *device) Notify() <-chan struct{} {
	if d.events.pending.Load() || d.closed.Load() {
		trySignal(d.events.wake)
	}
	return d.events.wake
}
