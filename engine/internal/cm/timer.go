package cm

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
)

var bigEndian = binary.BigEndian

// The retransmission interval doubles from initialRetransmitInterval to
// maxRetransmitInterval. It is also capped so that minTransmitCount transmissions fit in
// the timeout.
const (
	initialRetransmitInterval = 20 * time.Millisecond
	maxRetransmitInterval     = time.Second
	minTransmitCount          = 16
)

// A retransmitTimer resends message until it is stopped or deadline has passed.
type retransmitTimer struct {
	timer       *time.Timer
	fireTime    time.Time // zero if the timer is stopped
	message     *mad.MAD  // nil for a timeout without retransmission
	deadline    time.Time
	maxDeadline time.Time // the latest deadline that MRAs can set
	interval    time.Duration
	maxInterval time.Duration
}

// sendWithRetransmit sends m, and resends it until timeout has passed. It returns the
// error of the first transmission.
func (c *conn) sendWithRetransmit(m *mad.MAD, timeout time.Duration) error {
	c.message, c.deadline = m, time.Now().Add(timeout)
	c.maxInterval = min(maxRetransmitInterval, max(timeout/minTransmitCount, time.Millisecond))
	c.interval = min(initialRetransmitInterval, c.maxInterval)
	return c.transmit()
}

func (c *conn) transmit() error {
	// The jitter spreads the retransmissions of a burst that overflowed the peer's receive
	// queue.
	c.setTimer(min(c.interval-rand.N(c.interval/4), time.Until(c.deadline)))
	c.interval = min(2*c.interval, c.maxInterval)
	if c.message.Header().Method == mad.Get {
		return c.port.transport.Resend(c.message, c.peerAddress)
	}
	return c.port.transport.Send(c.message, c.peerAddress, mad.Retry{})
}

// startTimeout calls handleTimeout after d, and sends nothing.
func (c *conn) startTimeout(d time.Duration) {
	c.message, c.deadline = nil, time.Now().Add(d)
	c.setTimer(d)
}

func (c *conn) setTimer(d time.Duration) {
	if c.fireTime = time.Now().Add(d); c.timer == nil {
		c.timer = time.AfterFunc(d, c.handleTimer)
	} else {
		c.timer.Reset(d)
	}
}

func (c *conn) stopTimer() {
	if c.message, c.fireTime = nil, (time.Time{}); c.timer != nil {
		c.timer.Stop()
	}
}

func (c *conn) handleTimer() {
	c.manager.mu.Lock()
	defer c.manager.unlock()
	switch now := time.Now(); {
	case c.fireTime.IsZero() || now.Before(c.fireTime): // The timer was stopped or reset while this call waited for the lock.
	case c.message == nil:
		c.handleTimeout()
	case now.Before(c.deadline):
		_ = c.transmit() // A failed send is treated as a lost message.
	case now.Sub(c.fireTime) > maxRetransmitInterval:
		// The timer is late, so this process was stopped. The response may be waiting for the
		// pollers.
		c.deadline = now.Add(maxRetransmitInterval)
		_ = c.transmit()
	default:
		c.handleTimeout()
	}
}

// handleTimeout handles the expiry of c.deadline.
func (c *conn) handleTimeout() {
	switch c.state {
	case reqSent:
		c.reject(hw.RejectTimeout, nil, hw.ErrTimeout)
	case repSent:
		c.reject(hw.RejectTimeout, nil, fmt.Errorf("%w: the peer did not confirm the connection within %v", hw.ErrTimeout, c.params.Timeout))
	case reqReceived:
		c.reject(hw.RejectTimeout, nil, fmt.Errorf("%w: the request was not accepted or rejected within %v", hw.ErrTimeout, acceptTimeout))
	case established:
		c.handleKeepAliveTimeout()
	case dreqSent:
		c.finish(nil)
	}
}
