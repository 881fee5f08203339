package transport

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// minLossHoldoff is the minimum time after a retransmission during which further
// reports of the same loss are ignored.
const minLossHoldoff = 100 * time.Microsecond

// handleLoss retransmits after a sequence NAK or a gap in responses. Every packet that
// was in flight behind c.unacked may report the same loss, so repeats are ignored for
// two round trips.
func (c *conn) handleLoss() {
	isRepeat := c.retransmitAt != 0 && c.retransmitFrom == c.unacked &&
		c.port.time()-c.retransmitAt < max(2*c.rtt.smoothed, minLossHoldoff)
	if !isRepeat && !c.inRNRDelay {
		c.window.halve(c.unacked, c.sentEnd)
		c.retransmit()
	}
}

// retransmit schedules every packet from c.unacked on to be sent again (go-back-N).
func (c *conn) retransmit() {
	now := c.port.time()
	c.retransmitFrom, c.retransmitAt, c.rtoStart = c.unacked, now, now
	c.rtt.sampling = false
	c.rewind(c.qp.Oldest())
	c.qp.Schedule()
}

// handleRNRNAK processes an RNR NAK for the packet at c.unacked.
func (c *conn) handleRNRNAK(rnrTimer ibproto.RNRTimer) {
	switch limit := c.qp.Attr.RNRRetries; {
	case c.inRNRDelay:
	case limit != hw.RNRForever && c.rnrRetryCount == limit:
		c.qp.FailSend(hw.RNRRetryExceeded,
			fmt.Errorf("the peer has no receive posted (RNRRetries is %d, the peer's RNRDelay is %v)", limit, rnrTimer.Delay()))
	default:
		c.rnrRetryCount++
		c.inRNRDelay = true
		c.window.collapse(c.unacked, c.sentEnd) // The responder discards all later packets.
		c.port.hca.StartTimer(&c.timer, rnrTimer.Delay())
	}
}

// recordProgress restarts the retransmission timeout and the ACK timeout.
func (c *conn) recordProgress(now time.Duration) {
	c.progressAt, c.rtoStart, c.ackTimeoutStart = now, now, now
}

// deadline returns when the retransmission timeout or the ACK timeout next expires.
func (c *conn) deadline() time.Duration {
	deadline := c.rtoStart + c.rtt.timeout()
	if timeout := c.qp.Attr.Timeout; timeout > 0 {
		deadline = min(deadline, c.ackTimeoutStart+timeout)
	}
	return deadline
}

// armTimer starts c.timer while packets are in flight. Progress does not restart the
// timer: if it fires before the deadline, handleTimeout arms it again.
func (c *conn) armTimer() {
	if c.unacked < c.sentEnd && (!c.timer.Running() || c.deadline() < c.timer.When()) {
		c.port.hca.StartTimer(&c.timer, c.deadline()-c.port.time())
	}
}

// handleTimeout runs when c.timer fires. It retransmits if the RNR delay or c.deadline has
// passed, and fails the QP once its retries are exhausted.
func (c *conn) handleTimeout() {
	defer c.port.flush()
	now := c.port.time()
	switch {
	case c.inRNRDelay: // An RNR NAK shows that the peer is alive.
		c.inRNRDelay, c.retryCount, c.rtt.backoff = false, 0, 0
		c.recordProgress(now)
		c.retransmit()
	case c.unacked == c.sentEnd || now < c.deadline():
	default:
		c.recordLinkState(now)
		if c.isRequestOversized() || !c.consumeRetry(now) {
			c.qp.FailSend(hw.RetryExceeded, c.explainTimeout(now))
			return
		}
		c.port.hca.Counters.Timeouts++
		c.rtt.backoff++
		c.window.collapse(c.unacked, c.sentEnd)
		c.retransmit()
	}
	c.armTimer()
}

// consumeRetry increments retryCount if a whole Attr.Timeout has passed without
// progress, and reports whether retryCount is within Attr.Retries. Retransmissions
// before that do not count.
func (c *conn) consumeRetry(now time.Duration) bool {
	attr := &c.qp.Attr
	if attr.Timeout == 0 || now < c.ackTimeoutStart+attr.Timeout {
		return true
	}
	c.ackTimeoutStart = now
	c.retryCount++
	return c.retryCount <= attr.Retries
}
