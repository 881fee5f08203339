package engine

import (
	"fmt"
	"log/slog"
	"math"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine/internal/poller"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/recovery"
)

const (
	// timerSlack is the maximum lateness of a Go timer: the runtime sleeps in milliseconds.
	timerSlack = 2 * time.Millisecond
	noDeadline = time.Duration(math.MaxInt64)
	noCQNum    = math.MaxUint32 // the CQ number of an alarm's poller slot
)

// An Alarm is a timer that the pollers check, for pacing requests. Its precision is about
// a microsecond, where that of a [time.Timer] is a millisecond. In exchange, a poller
// busy-polls from 2 ms before the deadline. It is safe for concurrent use.
type Alarm struct {
	callback  func()
	logger    *slog.Logger
	epoch     time.Time
	deadline  atomic.Duration // since epoch
	isParked  atomic.Bool     // the slot's ready bit is clear
	isPolling atomic.Bool     // a poller is in Poll
	isClosed  atomic.Bool
	slot      *poller.Slot
	timer     *time.Timer // calls unpark, timerSlack before the deadline
}

// NewAlarm returns an alarm that is not set. A poller calls callback each time the alarm
// fires, so callback should be brief, such as sending a message to an actor.
func (e *Engine) NewAlarm(callback func()) (*Alarm, error) {
	if callback == nil {
		return nil, fmt.Errorf("%w: the alarm's callback is nil", hw.ErrInvalid)
	}
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	slot, err := e.pollers.NewSlot(noCQNum)
	if err != nil {
		return nil, err
	}
	a := &Alarm{callback: callback, logger: e.config.Logger, epoch: time.Now(), slot: slot}
	a.deadline.Store(noDeadline)
	a.timer = time.AfterFunc(noDeadline, a.unpark)
	slot.Serve(alarmTarget{a})
	return a, nil
}

// Set makes the alarm fire once at deadline, replacing any earlier setting.
func (a *Alarm) Set(deadline time.Time) {
	a.deadline.Store(max(deadline.Sub(a.epoch), 0))
	a.unpark()
}

// Stop cancels Set. It does not wait for a callback that has started.
func (a *Alarm) Stop() { a.deadline.Store(noDeadline) }

// Close stops the alarm permanently. Closing the engine does so too.
func (a *Alarm) Close() {
	if a.isClosed.CompareAndSwap(false, true) {
		a.Stop()
		a.unpark()
	}
}

// park clears the ready bit for duration, unless a.deadline no longer equals deadline.
func (a *Alarm) park(deadline, duration time.Duration) {
	a.slot.ClearReady()
	a.isParked.Store(true)
	a.timer.Reset(duration)
	if a.deadline.Load() != deadline || a.isClosed.Load() {
		a.unpark()
	}
}

func (a *Alarm) unpark() {
	if a.isParked.Load() && a.isParked.CompareAndSwap(true, false) {
		a.slot.Wake()
	}
}

// alarmTarget implements [poller.Target], which keeps Poll out of Alarm's method set.
type alarmTarget struct{ *Alarm }

func (a alarmTarget) Poll(arm bool) bool {
	if !a.isPolling.CompareAndSwap(false, true) {
		return false
	}
	deadline := a.deadline.Load()
	if a.isClosed.Load() { // isPolling stays set, so the slot is unregistered only once.
		a.timer.Stop()
		a.slot.Unregister()
		return false
	}
	remaining := deadline - time.Since(a.epoch)
	if remaining > timerSlack {
		a.park(deadline, remaining-timerSlack)
	}
	a.isPolling.Store(false)

	if remaining <= 0 && a.deadline.CompareAndSwap(deadline, noDeadline) {
		recovery.RunCallback(a.logger, "alarm callback panicked", a.callback)
		return true
	}
	return arm && remaining <= timerSlack // Reporting work keeps the poller from sleeping.
}
