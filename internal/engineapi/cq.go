package engineapi

import (
	"time"

	"github.com/dpeng/dpeng/hw"
)

// A Scheduler connects one CQ to the engine's pollers.
type Scheduler interface {
	// Wake sets the CQ's ready bit, so that pollers call [CQControl.Poll].
	Wake()
	// ClearReady clears the ready bit until the next Wake or completion event.
	ClearReady()
	// Unregister removes the CQ from the pollers permanently.
	Unregister()
	// BeginInlinePoll records that a goroutine other than a poller is about to poll the
	// CQ, and returns how long it may busy-poll.
	BeginInlinePoll() time.Duration
	// Yield makes a poller call runtime.Gosched after its current pass.
	Yield()
	// ReportFailure is called before delivering a completion that failed its QP.
	ReportFailure(hw.QPN, hw.Status)
}

// A CQControl is the engine's interface to a CQ actor.
type CQControl interface {
	// Poll delivers at most one batch, and reports whether it did. If arm is set, it arms
	// an empty CQ immediately. It returns false without waiting if the actor is busy.
	Poll(arm bool) bool
	// Attach returns the device's CQ for a new QP. The CQ cannot close until Detach.
	Attach() (hw.CQ, error)
	// Detach undoes one Attach.
	Detach()
	// Scheduler returns the scheduler that was passed to SpawnCQ.
	Scheduler() Scheduler
}

const (
	// maxPollTimeout exceeds a round trip on a local network, and is about the cost of
	// a few goroutine sleeps and wake-ups.
	maxPollTimeout    = 30 * time.Microsecond
	pollsPerClockRead = 16
)

// PollUntil polls the *cq.CQ on the calling goroutine until isDone returns true or at most
// maxPollTimeout has elapsed. Calling it before blocking on a subscriber avoids the
// scheduler's wake-up latency. Run-to-completion subscribers may run during the call.
// It is not a method of CQControl because isDone would then escape to the heap.
func PollUntil(cq Handle, isDone func() bool) {
	control := ControlCQ(cq)
	scheduler := control.Scheduler()
	defer scheduler.Wake() // A poller may have skipped the busy actor and gone to sleep.
	var start time.Time
	for timeout := min(scheduler.BeginInlinePoll(), maxPollTimeout); timeout > 0; {
		for range pollsPerClockRead {
			if control.Poll(false); isDone() {
				return
			}
		}
		if start.IsZero() {
			start = time.Now()
		} else if time.Since(start) > timeout {
			return
		}
	}
}
