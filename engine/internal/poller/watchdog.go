package poller

import (
	"slices"
	"time"
)

// watchdogPeriod is the interval between the watchdog's checks. An awake worker whose
// heartbeat has not changed between two checks is retired.
const watchdogPeriod = 5 * time.Millisecond

// MaxBlocked is the number of retired workers that may be blocked in handlers and still be
// replaced. Beyond it, a stalled worker is replaced only when a retired one exits.
const MaxBlocked = 256

// armWatchdog schedules a check unless one is scheduled. The caller holds p.mu.
func (p *Pool) armWatchdog() {
	if !p.isWatchdogArmed && !p.isStopped.Load() {
		p.isWatchdogArmed = true
		p.watchdog.Reset(watchdogPeriod)
	}
}

// checkWorkers retires stalled workers. It does not reschedule itself while all workers
// sleep, so that an idle pool causes no wake-ups.
func (p *Pool) checkWorkers() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isWatchdogArmed = false
	if p.isStopped.Load() {
		return
	}
	for i, w := range p.workers {
		if w == nil {
			continue
		}
		heartbeat := w.heartbeat.Load()
		if !w.isAsleep && heartbeat == w.lastHeartbeat {
			p.retireWorker(i)
		}
		w.lastHeartbeat = heartbeat
	}
	if p.awakeCount.Load() > 0 {
		p.armWatchdog()
	}
}

// retireWorker removes the stalled p.workers[i] from service, and replaces it unless that
// would exceed MaxBlocked. The caller holds p.mu.
func (p *Pool) retireWorker(i int) {
	p.workers[i].isRetired.Store(true)
	p.workers[i] = nil
	p.awakeCount.Dec()
	p.retiredCount.Inc()
	if p.blockedCount++; p.blockedCount <= MaxBlocked {
		p.startWorker(i)
		return
	}
	if p.blockedCount == MaxBlocked+1 {
		p.Logger.Error("too many handlers are blocked: their pollers are no longer replaced", "limit", MaxBlocked)
	}
	p.wakeWorker() // Workers that went to sleep while this one was awake do not wait on the device.
}

// handleRetiredExit accounts for the exit of a retired worker, and starts a replacement
// that MaxBlocked had prevented. The caller holds p.mu.
func (p *Pool) handleRetiredExit() {
	p.blockedCount--
	if i := slices.Index(p.workers, nil); i >= 0 && !p.isStopped.Load() {
		p.startWorker(i)
		p.armWatchdog()
	}
}
