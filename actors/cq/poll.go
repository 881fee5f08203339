package cq

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/recovery"
)

// maxEmptyPolls is the number of consecutive empty polls after which the CQ is armed, so
// that idle CQs cost busy pollers nothing.
const maxEmptyPolls = 1024

// poll delivers at most one batch to each subscriber, and reports whether it found work.
// If arm is set, it arms an empty CQ immediately. The caller owns c.mailbox.
func (c *CQ) poll(arm bool) bool {
	isWaiting, hasRedelivered := c.redeliverPending()
	switch {
	case hasRedelivered:
		return true
	case c.isStopped:
		return false
	case isWaiting:
		c.scheduler.ClearReady()
		return false
	}

	if len(c.subscriptions) > 0 && c.fetchBatch() {
		return true
	}
	if c.isClosing {
		c.destroy()
		c.system.Root.Stop(c.pid)
		return false
	}
	if c.emptyPollCount++; len(c.subscriptions) > 0 && !arm && c.emptyPollCount < maxEmptyPolls {
		return false
	}
	return c.armQueue()
}

// redeliverPending redelivers the unconsumed completions of the last batch, and removes
// the subscriptions that have ended. isWaiting reports whether a batch is still in flight
// or a redelivery is delayed.
func (c *CQ) redeliverPending() (isWaiting, hasRedelivered bool) {
	for i := 0; i < len(c.subscriptions); i++ {
		switch s := c.subscriptions[i]; {
		case s.inflight != nil:
			isWaiting = true
		case s.isUnsubscribed:
			c.removeSubscription(i)
			i--
		case len(s.pending) == 0:
		case c.isClosing && s.stallCount >= maxStallsWhileClosing:
			recovery.SelectLogger(c.logger).Error("closing CQ dropped a subscriber that panics before it consumes a completion",
				"actor", s.pid, "completions", len(s.pending))
			c.removeSubscription(i)
			i--
		case s.backoffTimer != nil && !c.isClosing:
			isWaiting = true
		default:
			s.deliverPending()
			hasRedelivered = true
		}
	}
	return isWaiting, hasRedelivered
}

// removeSubscription removes c.subscriptions[i], and passes its unconsumed completions to
// subscribers added after the batch was delivered. If no subscriber remains, it stores
// them in c.unclaimed.
func (c *CQ) removeSubscription(i int) {
	s := c.subscriptions[i]
	s.close()
	c.subscriptions = slices.Delete(c.subscriptions, i, i+1)
	if len(c.subscriptions) == 0 {
		c.unclaimed = s.pending
	}
	for _, later := range c.subscriptions[i:] {
		if !later.hasReceivedBatch && len(later.pending) < len(s.pending) {
			later.pending = s.pending
		}
	}
}

// fetchBatch polls the device, delivers the completions to every subscriber, and reports
// whether there were any.
func (c *CQ) fetchBatch() bool {
	if c.fetchedCount == 0 {
		var err error
		if c.fetchedCount, err = c.queue.Poll(c.buffer); err != nil {
			c.logger.Error("poll CQ", "error", err)
		}
		if c.fetchedCount == 0 {
			return false
		}
		c.emptyPollCount = 0
		for i := range c.buffer[:c.fetchedCount] {
			if completion := &c.buffer[i]; completion.Status != hw.Success && completion.Status != hw.Flushed {
				c.scheduler.ReportFailure(completion.QPN, completion.Status)
			}
		}
		// A queued Subscribe may precede these completions, so handle the
		// mailbox first and deliver them in the next poll.
		if c.mailbox.UserMessageCount() > 0 {
			return true
		}
	}
	for _, s := range c.subscriptions {
		s.pending = c.buffer[:c.fetchedCount]
		s.deliverPending()
	}
	c.fetchedCount = 0
	return true
}

// armQueue clears the ready bit and requests a completion event. It then polls once more,
// because a completion that preceded Arm raises no event, and reports whether it found one.
func (c *CQ) armQueue() bool {
	c.emptyPollCount = 0
	c.scheduler.ClearReady()
	if len(c.subscriptions) == 0 {
		return false
	}
	if err := c.queue.Arm(false); err != nil {
		c.logger.Error("arm CQ", "error", err)
	}
	if !c.fetchBatch() {
		return false
	}
	c.scheduler.Wake()
	return true
}
