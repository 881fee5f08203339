package cq

import "github.com/asynkron/protoactor-go/actor"

// A Receipt is sent, as a pointer, after each batch to a subscriber that does not run to
// completion. The subscriber should ignore it. When Receive returns, protoactor sends the
// receipt's automatic response to the CQ, which acknowledges the batch.
type Receipt struct {
	actor.AutoRespond
	delivery delivery
}

// A delivery identifies an owned batch that was sent to a subscriber.
type delivery struct {
	subscription *subscription
	batch        *Batch
}

func (d *delivery) GetAutoResponse(actor.Context) any { return (*batchHandled)(d) }

// The results of a delivery. Either may arrive when a later batch is already in flight.
type (
	batchHandled     delivery // the subscriber will consume no more of the batch
	batchInterrupted delivery // the subscriber panicked with completions unconsumed
)

// sendOwnedBatch sends b, which the subscriber may keep, and its receipt.
func (s *subscription) sendOwnedBatch(b *Batch) {
	s.inflight = b
	s.lastOwnedBatch.Store(b)
	receipt := &Receipt{delivery: delivery{s, b}}
	receipt.AutoRespond = &receipt.delivery
	root := s.cq.system.Root
	root.Send(s.pid, b)
	root.RequestWithCustomSender(s.pid, receipt, s.cq.pid)
}

// resendRemainder handles a panic that left completions unconsumed in the owned batch s.inflight.
func (s *subscription) resendRemainder() {
	if remainder := s.inflight.remainder(); remainder.Len() < s.inflight.Len() {
		s.stallCount = 0
		s.sendOwnedBatch(remainder)
	} else {
		s.completeDelivery(false)
	}
}

// handleSystemEvent receives the actor system's events, which are the only indication
// that a receipt will get no response.
func (s *subscription) handleSystemEvent(event any) {
	switch e := event.(type) {
	case *actor.SupervisorEvent:
		if e.Child.Equal(s.pid) {
			s.reportPanic()
		}
	case *actor.DeadLetterEvent: // protoactor notifies no watcher of an actor that panics on Stopped.
		if r, ok := e.Message.(*Receipt); ok && r.delivery.subscription == s {
			s.cq.mailbox.PostUserMessage(&actor.Terminated{Who: s.pid})
		}
	}
}

// reportPanic runs while the subscriber is suspended. A SupervisorEvent does not name the
// message that caused the panic. It may have been the receipt, which is therefore assumed lost.
func (s *subscription) reportPanic() {
	switch b := s.lastOwnedBatch.Load(); {
	case b == nil:
	case b.remainder().Len() > 0:
		s.cq.mailbox.PostUserMessage(&batchInterrupted{s, b})
	default:
		s.cq.mailbox.PostUserMessage(&batchHandled{s, b})
	}
}
