package hwtest

import (
	"context"
	"runtime"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

// A poller calls a device's NextEvent and collects the events. It blocks on Notify whenever
// the device is idle, so every test also tests wake-ups.
type poller struct {
	dev        hw.Device
	stopPoller func()

	// mu guards events. It is also held during NextEvent and while a test accesses the
	// device's regions, which gives the race detector a happens-before edge that it cannot see
	// through a link.
	mu     sync.Mutex
	events []hw.Event
}

// startPoller takes ownership of dev, and closes it when the test finishes.
func startPoller(tb testing.TB, dev hw.Device) *poller {
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(context.Background())
	p := &poller{dev: dev, stopPoller: func() {
		cancel()
		running.Wait()
	}}
	running.Go(func() {
		for ctx.Err() == nil {
			if !p.pollOnce() {
				select {
				case <-dev.Notify():
				case <-ctx.Done():
				}
			}
			runtime.Gosched()
		}
	})
	tb.Cleanup(func() {
		p.stopPoller()
		must(tb, dev.Close())
	})
	return p
}

// pollOnce calls NextEvent once, and reports whether the device had any work.
func (p *poller) pollOnce() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	ev := p.dev.NextEvent()
	// Port events depend on the network, which no test controls.
	if ev.Kind != hw.EventNone && ev.Kind != hw.EventProgress && !ev.Kind.OfPort() {
		p.events = append(p.events, ev)
	}
	return ev.Kind != hw.EventNone
}

func (p *poller) eventCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.events)
}

// drainEvents returns the events since the last call, including pending ones.
func (p *poller) drainEvents() []hw.Event {
	retryUntil(func() bool { return !p.pollOnce() })
	p.mu.Lock()
	defer p.mu.Unlock()
	events := p.events
	p.events = nil
	return events
}
