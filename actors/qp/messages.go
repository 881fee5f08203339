package qp

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/recovery"
)

// The messages that a QP actor accepts, as pointers. Each calls the method of the same
// name, and the sender must not modify it until then. A message sent with Request gets
// a [*Result] in response. Without a sender, only a failure produces a Result, which goes
// to the receiver of the QP's events.
//
// A closed QP has no actor, so protoactor responds with a DeadLetterResponse.
type (
	// PostSend posts WRs to the send queue.
	PostSend struct{ WRs []hw.SendWR }
	// PostRecv posts WRs to the receive queue.
	PostRecv struct{ WRs []hw.RecvWR }
	// Connect connects the QP to Remote.
	Connect struct{ Remote hw.Endpoint }
	// Join attaches the QP to a multicast group.
	Join struct{ Group hw.GID }
	// Leave detaches the QP from a multicast group.
	Leave struct{ Group hw.GID }
	// Flush moves the QP to the ERROR state.
	Flush struct{}
	// Close destroys the QP and stops the actor.
	Close struct{}
)

// A Result is the response to one of the messages above.
type Result struct {
	QP      *QP
	Request any // the message
	N       int // number of work requests accepted
	Err     error
}

// An Event reports an asynchronous event of a QP. It is sent as a pointer.
type Event struct {
	QP   *QP
	Kind hw.EventKind
}

func (q *QP) receive(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case *PostSend:
		acceptedCount, err := q.queue.PostSend(m.WRs)
		q.sendResult(ctx, acceptedCount, err)
	case *PostRecv:
		acceptedCount, err := q.queue.PostRecv(m.WRs)
		q.sendResult(ctx, acceptedCount, err)
	case *Connect:
		q.sendResult(ctx, 0, hw.Connect(q.queue, hw.NewQPAttr(q.endpoint, m.Remote)))
	case *Join:
		q.sendResult(ctx, 0, q.queue.Join(m.Group))
	case *Leave:
		q.sendResult(ctx, 0, q.queue.Leave(m.Group))
	case *Flush:
		q.sendResult(ctx, 0, q.queue.Modify(hw.StateError, hw.QPAttr{}))
	case *Close:
		q.sendResult(ctx, 0, q.destroy())
	case hw.Event:
		q.sendDeferred(q.events, &Event{QP: q, Kind: m.Kind})
	case *actor.Stopping:
		if err := q.destroy(); err != nil {
			recovery.GuardLogger(ctx.Logger()).Error("close QP", "qp", q.Num(), "error", err)
		}
	case *actor.Stopped:
		q.hooks.Stopped()
	}
}

func (q *QP) sendResult(ctx actor.Context, acceptedCount int, err error) {
	receiver := ctx.Sender()
	if receiver == nil && err != nil {
		receiver = q.events
		recovery.GuardLogger(ctx.Logger()).Warn("QP rejected a message", "qp", q.Num(), "error", err)
	}
	if receiver != nil {
		q.sendDeferred(receiver, &Result{QP: q, Request: ctx.Message(), N: acceptedCount, Err: err})
	}
}

// sendDeferred sends message after ownership is released, because receiver may run on this
// goroutine and call the QP. A nil receiver is ignored.
func (q *QP) sendDeferred(receiver *actor.PID, message any) {
	if receiver != nil {
		q.mailbox.Defer(func() { q.system.Root.Send(receiver, message) })
	}
}
