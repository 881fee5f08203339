package poller

import (
	"runtime"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/spin"
)

const (
	// A round is the passes that a worker makes between two clock reads. The pass count
	// adapts so that an idle round lasts about roundTime: a pass may make a system call.
	minPasses, maxPasses = 16, 128
	roundTime            = 10 * time.Microsecond
	// roundsPerYield is the number of busy rounds between calls of runtime.Gosched.
	roundsPerYield = 256
	// passesPerEventRead is the number of passes between reads of the device's events while
	// a CQ is ready. Polling a CQ also drives the device.
	passesPerEventRead = 8
	// maxEventsPerPass bounds the events handled before the CQs are polled again.
	maxEventsPerPass = 64
)

// A worker busy-polls while there is work. Without work it yields between rounds for
// Config.Spin, and then arms the CQs and sleeps.
type worker struct {
	pool         *Pool
	heartbeat    atomic.Uint64 // incremented to show progress to the watchdog
	isRetired    atomic.Bool   // the worker exits when its handler returns
	yielder      spin.Yielder
	readyIndexes []int // the slots of the last pass

	// Guarded by pool.mu.
	isAsleep      bool
	lastHeartbeat uint64 // heartbeat at the watchdog's last check
}

func (w *worker) run() {
	p := w.pool
	defer w.exit()

	start, isIdle, passCount := time.Now(), false, maxPasses
	var now, idleSince time.Duration
	for roundCount := 1; !w.isRetired.Load() && !p.isStopped.Load(); roundCount++ {
		roundStart, foundWork := now, w.runRound(passCount)
		switch {
		case foundWork:
			w.yielder.Reset()
			if roundCount%roundsPerYield == 0 {
				runtime.Gosched()
			}
		case p.Spin >= 0 && (!isIdle || now-idleSince < p.Spin):
			elapsed := max(time.Since(start)-roundStart, 1)
			passCount = min(max(int(time.Duration(passCount)*roundTime/elapsed), passCount/2, minPasses), maxPasses)
			w.yieldCPU()
		default:
			foundWork = w.armAndSleep()
		}
		if now = time.Since(start); foundWork {
			p.busyTime.Add(now - roundStart)
		} else if !isIdle {
			idleSince = roundStart
		}
		isIdle = !foundWork
	}
}

func (w *worker) exit() {
	p := w.pool
	p.wakeWorker() // A retired worker may leave a ready CQ that the others skipped.
	p.mu.Lock()
	defer p.mu.Unlock()
	if w.isRetired.Load() {
		p.handleRetiredExit()
	}
}

// yieldCPU yields the core. The yielder backs off after a long yield, but that is undone
// if application goroutines polled inline meanwhile: keeping the core would delay them.
func (w *worker) yieldCPU() {
	inlinePollCount := w.pool.inlinePollCount.Load()
	if w.yielder.Yield(); w.pool.inlinePollCount.Load() != inlinePollCount {
		w.yielder.ResetBackoff()
	}
}

// armAndSleep arms the CQs, and sleeps unless that pass finds work.
func (w *worker) armAndSleep() (foundWork bool) {
	sleepCount := w.pool.sleepCount.Load()
	if foundWork = w.runPass(true, true); !foundWork {
		w.sleep(sleepCount)
	}
	return foundWork
}

func (w *worker) runRound(passCount int) (foundWork bool) {
	for i := range passCount {
		if w.runPass(len(w.readyIndexes) == 0 || i%passesPerEventRead == 0, false) {
			foundWork = true
			w.heartbeat.Inc()
			if w.isRetired.Load() {
				break
			}
		} else if w.pool.Spin < 0 {
			break
		}
	}
	w.heartbeat.Inc()
	return foundWork
}

// runPass polls every ready target once, and reports whether there was work.
func (w *worker) runPass(readEvents, arm bool) bool {
	p := w.pool
	yieldCount := p.yieldCount.Load()
	foundEvent := readEvents && w.dispatchEvents()
	busyCount := 0
	w.readyIndexes = p.ready.AppendTo(w.readyIndexes[:0])
	for _, index := range w.readyIndexes {
		if slot := p.slots.entryAt(index).Load(); slot != nil && slot.target.Poll(arm) {
			busyCount++
		}
	}
	if busyCount > 1 && p.AwakeCount() < p.Workers {
		p.wakeWorker()
	}
	if busyCount > 0 && p.yieldCount.Load() != yieldCount {
		runtime.Gosched()
	}
	return foundEvent || busyCount > 0
}

func (w *worker) dispatchEvents() (foundEvent bool) {
	p := w.pool
	for range maxEventsPerPass {
		switch event := p.device.NextEvent(); event.Kind {
		case hw.EventNone:
			return foundEvent
		case hw.EventProgress:
			return true
		case hw.EventCompletion:
			if slot := p.slots.lookupCQ(event.Num); slot != nil {
				p.ready.Add(slot.index)
			}
		default:
			p.Event(event)
		}
		foundEvent = true
	}
	return true
}

// sleep waits for work. Only the last awake worker waits on the device's Notify channel:
// while another worker polls the device, a peer need not spend a system call on a wake-up.
//
// sleepCount is pool.sleepCount before the last pass. If it has changed, another worker
// may have skipped a ready CQ that w was polling, so w returns to poll again.
func (w *worker) sleep(sleepCount uint64) {
	p := w.pool
	p.mu.Lock()
	if w.isRetired.Load() || p.sleepCount.Load() != sleepCount {
		p.mu.Unlock()
		return
	}
	w.isAsleep = true
	p.sleepCount.Inc()
	isLast := p.awakeCount.Dec() == 0
	p.mu.Unlock()

	var deviceReady <-chan struct{}
	if isLast {
		deviceReady = p.device.Notify()
	}
	select {
	case <-deviceReady:
	case <-p.wake:
	case <-p.stop:
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	w.isAsleep = false
	w.heartbeat.Inc()
	p.awakeCount.Inc()
	p.armWatchdog()
}
