// Package cq is the actor that owns a completion queue. The engine's pollers poll the
// device's CQ through the actor, which sends the completions to its subscribers as [Batch]
// messages, and arms the CQ when it stays empty. Create a CQ with engine.Engine.NewCQ.
//
// Every subscriber receives every completion, in order, one batch at a time. The actor
// does not poll the device again until all subscribers have handled the last batch, so a
// slow subscriber fills the work queues and makes posts fail, but no mailbox grows. Without
// a subscriber, completions stay in the CQ.
package cq

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/mailbox"
)

var errClosed = fmt.Errorf("CQ: %w", hw.ErrClosed)

// The messages that the actor accepts, as pointers. Each does what the method of the same name does.
type (
	// Subscribe sends the batches to PID.
	Subscribe struct{ PID *actor.PID }
	// Unsubscribe ends PID's subscription.
	Unsubscribe struct{ PID *actor.PID }

	closeRequest struct{}
)

// A CQ is the handle of a CQ actor. It is safe for concurrent use, and none of its
// methods waits for a subscriber.
type CQ struct {
	system    *actor.ActorSystem
	logger    *slog.Logger
	pid       *actor.PID
	mailbox   mailbox.Mailbox
	queue     hw.CQ
	scheduler engineapi.Scheduler
	wake      func() // scheduler.Wake, bound once to avoid allocating
	done      chan struct{}

	// mu guards attachCount and isClosed. No other lock is acquired while it is held.
	mu          sync.Mutex
	attachCount int // work queues that complete on this CQ
	isClosed    bool

	// Guarded by ownership of mailbox.
	subscriptions  []*subscription
	buffer         []hw.Completion
	fetchedCount   int             // completions in buffer that have not been delivered
	unclaimed      []hw.Completion // unconsumed by the last subscriber, for the next one
	emptyPollCount int
	isClosing      bool
	isStopped      bool
}

// PID returns the actor's address, which accepts [*Subscribe] and [*Unsubscribe].
func (c *CQ) PID() *actor.PID { return c.pid }

// Subscribe sends the CQ's batches to pid until Unsubscribe is called or pid stops.
// Subscribing pid again has no effect.
func (c *CQ) Subscribe(pid *actor.PID) error { return c.sendRequest(pid, &Subscribe{pid}) }

// Unsubscribe ends pid's subscription. One batch may still be in flight.
func (c *CQ) Unsubscribe(pid *actor.PID) error { return c.sendRequest(pid, &Unsubscribe{pid}) }

func (c *CQ) sendRequest(subscriber *actor.PID, request any) error {
	c.mu.Lock()
	isClosed := c.isClosed
	c.mu.Unlock()
	switch {
	case isClosed:
		return errClosed
	case subscriber == nil:
		return fmt.Errorf("%w: the subscriber's PID is nil", hw.ErrInvalid)
	}
	c.mailbox.PostUserMessage(request)
	return nil
}

// Yield makes the poller that runs the calling subscriber yield its processor after the
// current pass. Call it after starting or waking a goroutine: Go queues that goroutine
// behind the poller, which does not block while it has work.
func (c *CQ) Yield() { c.scheduler.Yield() }

// Close destroys the CQ once its subscribers have received every completion. It does not
// wait for that: see Done. It fails with [hw.ErrBusy] while a QP uses the CQ.
func (c *CQ) Close() error {
	c.mu.Lock()
	attachCount := c.attachCount
	c.isClosed = attachCount == 0
	c.mu.Unlock()
	if attachCount > 0 {
		return fmt.Errorf("close CQ: %w: %d work queues use it: close its QPs first", hw.ErrBusy, attachCount)
	}
	c.mailbox.PostUserMessage(closeRequest{})
	return nil
}

// Done returns a channel that is closed when the CQ has been destroyed.
func (c *CQ) Done() <-chan struct{} { return c.done }

func (c *CQ) receive(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case *Subscribe:
		c.addSubscription(ctx, m.PID)
	case *Unsubscribe:
		if s := c.findSubscription(m.PID); s != nil {
			s.isUnsubscribed = true
		}
	case *borrowedBatchDone:
		m.subscription.completeDelivery(m.isHandled)
	case *batchHandled:
		if s := m.subscription; s.inflight == m.batch {
			s.completeDelivery(true)
		}
	case *batchInterrupted:
		if s := m.subscription; s.inflight == m.batch {
			s.resendRemainder()
		}
	case *actor.Terminated:
		if s := c.findSubscription(m.Who); s != nil {
			s.isUnsubscribed, s.isTerminated = true, true
			s.completeDelivery(false)
		}
	case backoffExpired:
		m.subscription.backoffTimer = nil
	case closeRequest:
		c.isClosing = true
		for _, s := range c.subscriptions {
			s.stallCount = 0
		}
	case *actor.Stopping:
		c.destroy()
	}
	if !c.isStopped {
		// A poller may have skipped the busy actor and gone to sleep.
		c.mailbox.Defer(c.wake)
	}
}

func (c *CQ) addSubscription(ctx actor.Context, pid *actor.PID) {
	if pid == nil {
		return
	}
	s := c.findSubscription(pid)
	if s == nil {
		s = newSubscription(c, pid)
		s.pending, c.unclaimed = c.unclaimed, nil
		c.subscriptions = append(c.subscriptions, s)
	}
	s.isUnsubscribed = s.isTerminated
	ctx.Watch(pid)
}

func (c *CQ) findSubscription(pid *actor.PID) *subscription {
	if i := slices.IndexFunc(c.subscriptions, func(s *subscription) bool { return s.pid.Equal(pid) }); i >= 0 {
		return c.subscriptions[i]
	}
	return nil
}

// destroy frees everything except the actor itself.
func (c *CQ) destroy() {
	if c.isStopped {
		return
	}
	c.isStopped = true
	for _, s := range c.subscriptions {
		s.close()
	}
	c.subscriptions = nil
	c.scheduler.Unregister()
	if err := c.queue.Close(); err != nil {
		c.logger.Error("close CQ", "error", err)
	}
	close(c.done)
}
