package bench

import (
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/spin"
)

const (
	pollBatch      = 64
	pollsPerRound  = 128 // an idle round takes a few microseconds
	roundsPerYield = 256 // while busy
	idleSpin       = 200 * time.Microsecond
)

// directDriver runs the worker in a loop that polls the device.
type directDriver struct {
	hw.PD
	device  hw.Device
	adapter Adapter
	events  bool
	cq      hw.CQ

	calls    chan func()
	done     chan struct{}
	loopDone sync.WaitGroup

	// Only runLoop's goroutine uses these while it runs.
	worker      *worker
	completions [pollBatch]hw.Completion
	closed      bool
}

func openDirect(a Adapter, events bool) (driver, error) {
	device, err := engine.OpenDevice(a.config())
	if err != nil {
		return nil, err
	}
	pd, err := device.NewPD()
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &directDriver{
		PD: pd, device: device, adapter: a, events: events,
		calls: make(chan func(), 1), done: make(chan struct{}, 1),
	}, nil
}

func (d *directDriver) Info() hw.DeviceInfo { return d.device.Info() }

func (d *directDriver) portInfo() (hw.PortInfo, error) { return d.device.Port(d.adapter.port()) }

func (d *directDriver) counters() (hw.Counters, error) { return d.device.Counters(d.adapter.port()) }

func (d *directDriver) start(w *worker, depth int) (err error) {
	if d.cq, err = d.device.NewCQ(depth); err != nil {
		return err
	}
	d.worker = w
	d.loopDone.Go(d.runLoop)
	return nil
}

func (d *directDriver) newQP(typ hw.QPType, size hw.QPSize, gidIndex int) (queuePair, error) {
	q, err := d.NewQP(hw.QPConfig{Type: typ, SendCQ: d.cq, QPSize: size})
	if err != nil {
		return queuePair{}, err
	}
	localEndpoint, err := hw.NewEndpoint(d.device, q, d.adapter.port(), gidIndex)
	return queuePair{q, localEndpoint, func(attr hw.QPAttr) error { return hw.Connect(q, attr) }}, err
}

func (d *directDriver) execute(f func()) {
	d.calls <- f
	<-d.done
}

func (d *directDriver) close() error {
	if d.worker != nil {
		d.execute(func() { d.closed = true })
		d.loopDone.Wait()
	}
	return d.device.Close()
}

// runLoop polls while there is work. When idle it yields, because the peer may need this
// CPU. It sleeps at once if d.events is set, and otherwise after idleSpin unless the
// worker needs polling.
func (d *directDriver) runLoop() {
	var yielder spin.Yielder
	busyAt, wasBusy := clock(), false
	for rounds := 1; !d.closed; rounds++ {
		busy := d.pollRound()
		if !busy && wasBusy {
			busyAt = clock()
		}
		wasBusy = busy
		switch {
		case len(d.calls) > 0:
			d.runCall(<-d.calls)
		case busy:
			yielder.Reset()
			if rounds%roundsPerYield == 0 {
				runtime.Gosched()
			}
		case d.worker.isPacing():
			yielder.Yield()
		case d.events || !d.worker.needsPolling() && clock()-busyAt > idleSpin:
			d.waitForEvent()
		default:
			yielder.Yield()
		}
	}
}

func (d *directDriver) runCall(f func()) {
	f()
	d.done <- struct{}{}
}

// pollRound polls up to pollsPerRound times, and reports whether it found work.
func (d *directDriver) pollRound() (worked bool) {
	// The target of one-sided requests gets no completions, so it polls only for events.
	oneSided := d.worker.isOneSidedTarget()
	for range pollsPerRound {
		switch {
		case oneSided && d.pollEvent(), !oneSided && d.pollCQ():
			worked = true
		case d.worker.isPacing():
			d.worker.postDueRequests()
		case d.events:
			return d.pollEvent() || worked
		}
	}
	return d.pollEvent() || worked
}

func (d *directDriver) pollCQ() bool {
	w := d.worker
	n, err := d.cq.Poll(d.completions[:])
	w.failOnError(err)
	for i := range n {
		w.handleCompletion(&d.completions[i])
	}
	if !w.pollLastByte() && n == 0 {
		return false
	}
	w.finishBatch()
	return true
}

func (d *directDriver) pollEvent() bool {
	kind := d.device.NextEvent().Kind
	d.worker.handleEvent(kind)
	return kind != hw.EventNone
}

func (d *directDriver) waitForEvent() {
	d.worker.failOnError(d.cq.Arm(false))
	if d.pollCQ() {
		return
	}
	select {
	case <-d.device.Notify():
	case f := <-d.calls:
		d.runCall(f)
	}
}
