package netconn

import (
	"sync"
	"time"
)

// A deadline is a channel that is closed at a given time. Changing the time allocates only
// if the deadline has expired. The zero value never expires. mu guards all fields.
type deadline struct {
	mu      sync.Mutex
	expiry  time.Time
	timer   *time.Timer
	channel chan struct{} // allocated on first use
	expired bool
}

// done returns the channel. It is replaced only when an expired deadline is extended.
func (d *deadline) done() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.getChannel()
}

func (d *deadline) getChannel() chan struct{} {
	if d.channel == nil {
		d.channel = make(chan struct{})
	}
	return d.channel
}

func (d *deadline) set(expiry time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.expiry = expiry
	d.update()
}

// update compares expiry with the clock, so a timer that fires for an earlier deadline has
// no effect.
func (d *deadline) update() {
	remaining := time.Until(d.expiry)
	expired := !d.expiry.IsZero() && remaining <= 0
	if expired && !d.expired {
		close(d.getChannel())
	} else if !expired && d.expired {
		d.channel = nil
	}
	d.expired = expired

	switch {
	case remaining > 0 && d.timer == nil:
		d.timer = time.AfterFunc(remaining, d.handleTimer)
	case remaining > 0:
		d.timer.Reset(remaining)
	case d.timer != nil:
		d.timer.Stop()
	}
}

func (d *deadline) handleTimer() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.update()
}
