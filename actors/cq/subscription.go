package cq

import (
	"slices"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"github.com/asynkron/protoactor-go/eventstream"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/mailbox"
)

// A subscriber that panics before it consumes a completion would otherwise be redelivered
// to in a busy loop, and would keep its CQ from closing.
const (
	maxRedeliveryDelay    = time.Second
	maxStallsWhileClosing = 32
)

// A subscription delivers to one subscriber, one batch at a time. Ownership of cq.mailbox
// guards its fields, except lastOwnedBatch.
type subscription struct {
	cq               *CQ
	pid              *actor.PID
	pending          []hw.Completion // to deliver next
	inflight         *Batch          // delivered, and not yet acknowledged
	hasReceivedBatch bool
	isUnsubscribed   bool
	isTerminated     bool        // the subscriber has stopped
	stallCount       int         // consecutive panics before which no completion was consumed
	backoffTimer     *time.Timer // non-nil while redelivery is delayed

	// For a run-to-completion subscriber.
	mailbox       *mailbox.Mailbox
	borrowedBatch Batch
	onBatchDone   func(isHandled bool)

	// For any other subscriber, whose panics are visible only on the event stream.
	systemEvents   *eventstream.Subscription
	lastOwnedBatch atomic.Pointer[Batch]
}

// borrowedBatchDone tells the CQ that a subscriber no longer uses a queued borrowedBatch.
type borrowedBatchDone struct {
	subscription *subscription
	isHandled    bool
}

// backoffExpired tells the CQ to redeliver to a subscription.
type backoffExpired struct{ subscription *subscription }

func newSubscription(c *CQ, pid *actor.PID) *subscription {
	s := &subscription{cq: c, pid: pid, mailbox: mailbox.Lookup(c.system, pid), borrowedBatch: Batch{CQ: c}}
	if s.mailbox != nil {
		handled, failed := &borrowedBatchDone{s, true}, &borrowedBatchDone{s, false}
		s.onBatchDone = func(isHandled bool) {
			if isHandled {
				c.mailbox.PostUserMessage(handled)
			} else {
				c.mailbox.PostUserMessage(failed)
			}
		}
		return s
	}
	s.systemEvents = c.system.EventStream.Subscribe(s.handleSystemEvent)
	return s
}

// deliverPending sends s.pending as one batch.
func (s *subscription) deliverPending() {
	completions := s.pending
	s.pending, s.hasReceivedBatch = nil, true
	if s.mailbox == nil {
		s.sendOwnedBatch(&Batch{CQ: s.cq, completions: slices.Clone(completions), sharedIndex: new(atomic.Int64)})
		return
	}
	batch := &s.borrowedBatch
	batch.completions, batch.nextIndex = completions, 0
	switch s.mailbox.PostWithCallback(batch, s.onBatchDone) {
	case mailbox.Handled:
		s.stallCount = 0
	case mailbox.Failed:
		s.reclaimWithBackoff(batch)
	case mailbox.Stopped:
		s.pending, s.isUnsubscribed, s.isTerminated = batch.reclaim(), true, true
	case mailbox.Queued:
		s.inflight = batch
	}
}

// reclaimWithBackoff moves the unconsumed completions of batch to s.pending. If the
// subscriber consumed none, it delays the redelivery exponentially.
func (s *subscription) reclaimWithBackoff(batch *Batch) {
	if s.pending = batch.reclaim(); len(s.pending) < batch.Len() {
		s.stallCount = 0
		return
	}
	if s.stallCount++; s.backoffTimer == nil {
		delay := min(10*time.Microsecond<<min(s.stallCount, 20), maxRedeliveryDelay)
		s.backoffTimer = time.AfterFunc(delay, func() { s.cq.mailbox.PostUserMessage(backoffExpired{s}) })
	}
}

// completeDelivery clears s.inflight. Unless isHandled is set, it reclaims the batch's
// unconsumed completions.
func (s *subscription) completeDelivery(isHandled bool) {
	switch {
	case s.inflight == nil:
	case isHandled:
		s.stallCount = 0
	default:
		s.reclaimWithBackoff(s.inflight)
	}
	s.inflight = nil
}

func (s *subscription) close() {
	if s.backoffTimer != nil {
		s.backoffTimer.Stop()
	}
	if !s.isTerminated {
		s.cq.mailbox.Context().Unwatch(s.pid)
	}
	if s.systemEvents != nil {
		s.cq.system.EventStream.Unsubscribe(s.systemEvents)
	}
}
