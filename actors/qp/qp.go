// Package qp is the actor that owns a queue pair, and serializes its posts and state
// transitions. Create a QP with engine.Engine.NewQP, or by dialing or accepting a connection.
//
// The methods of [QP] acquire exclusive access to the actor, call the device on the
// caller's goroutine, and return the result. The [PostSend] and [PostRecv] messages post
// without waiting for that access. Either way the completions go to the subscribers of the
// QP's CQs.
package qp

import (
	"fmt"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/mailbox"
)

var errClosed = fmt.Errorf("QP: %w", hw.ErrClosed)

// A QP is the handle of a QP actor. Any goroutine or handler may use it. No handler runs
// while a goroutine has exclusive access to the actor, so a call never waits for a handler,
// nor for a free slot in a queue. An [Event] or [Result] is delivered from another
// goroutine, so a caller may hold a lock that its handlers acquire.
type QP struct {
	system   *actor.ActorSystem
	pid      *actor.PID
	mailbox  mailbox.Mailbox
	endpoint hw.Endpoint
	events   *actor.PID

	// Guarded by ownership of mailbox, except queue's Err and DetachBuffers.
	queue    hw.QP
	hooks    engineapi.QPHooks
	isClosed bool
}

// PID returns the actor's address, which accepts [*PostSend], [*PostRecv], [*Connect],
// [*Join], [*Leave], [*Flush] and [*Close].
func (q *QP) PID() *actor.PID { return q.pid }

// Num returns the QP number.
func (q *QP) Num() hw.QPN { return q.endpoint.QPN }

// Endpoint returns the address that the peer passes to its Connect.
func (q *QP) Endpoint() hw.Endpoint { return q.endpoint }

// Connect moves an RC or UC QP through RTR to RTS, with the attributes of [hw.NewQPAttr].
func (q *QP) Connect(remote hw.Endpoint) error {
	return q.ConnectWith(hw.NewQPAttr(q.endpoint, remote))
}

// ConnectWith is Connect with explicit attributes.
func (q *QP) ConnectWith(attr hw.QPAttr) error {
	return q.runExclusive(func() error {
		if err := hw.Connect(q.queue, attr); err != nil {
			return fmt.Errorf("connect: %w", err)
		}
		return nil
	})
}

// PostSend posts wrs with one doorbell, as [hw.QP.PostSend] does, and returns the number
// accepted. The caller may reuse the slice when PostSend returns.
func (q *QP) PostSend(wrs []hw.SendWR) (n int, err error) {
	if !q.mailbox.Acquire() {
		return 0, errClosed
	}
	n, err = q.queue.PostSend(wrs)
	q.mailbox.Release()
	return n, err
}

// PostRecv posts receives, as [hw.QP.PostRecv] does. It may be called before Connect.
func (q *QP) PostRecv(wrs []hw.RecvWR) (n int, err error) {
	if !q.mailbox.Acquire() {
		return 0, errClosed
	}
	n, err = q.queue.PostRecv(wrs)
	q.mailbox.Release()
	return n, err
}

// Query returns the current state and attributes.
func (q *QP) Query() (hw.State, hw.QPAttr, error) {
	if !q.mailbox.Acquire() {
		return hw.StateReset, hw.QPAttr{}, errClosed
	}
	defer q.mailbox.Release()
	return q.queue.Query()
}

// Err returns why the QP failed, as [hw.QP.Err] does.
func (q *QP) Err() error { return q.queue.Err() }

// RevokeAccess revokes the peer's access to local memory, as [hw.QP.RevokeAccess] does.
func (q *QP) RevokeAccess() error { return q.runExclusive(q.queue.RevokeAccess) }

// DetachBuffers lets the caller reuse the buffers of the outstanding sends with the given
// ID, as [hw.QP.DetachBuffers] does. It reports whether the device supports that.
func (q *QP) DetachBuffers(id uint64) bool { return q.queue.DetachBuffers(id) }

// Modify makes one state transition, as [hw.QP.Modify] does.
func (q *QP) Modify(to hw.State, attr hw.QPAttr) error {
	return q.runExclusive(func() error { return q.queue.Modify(to, attr) })
}

// Join attaches a UD QP to a multicast group, as [hw.QP.Join] does.
func (q *QP) Join(group hw.GID) error {
	return q.runExclusive(func() error { return q.queue.Join(group) })
}

// Leave detaches the QP from a multicast group.
func (q *QP) Leave(group hw.GID) error {
	return q.runExclusive(func() error { return q.queue.Leave(group) })
}

// runExclusive runs operation while owning the actor.
func (q *QP) runExclusive(operation func() error) error {
	if !q.mailbox.Acquire() {
		return errClosed
	}
	defer q.mailbox.Release()
	return operation()
}

// Flush moves the QP to the ERROR state, which completes every outstanding request with [hw.Flushed].
func (q *QP) Flush() error { return q.Modify(hw.StateError, hw.QPAttr{}) }

// Close flushes and destroys the QP, and stops the actor. The CQs' subscribers still
// receive every completion.
func (q *QP) Close() error {
	if !q.mailbox.Acquire() {
		return nil
	}
	defer q.mailbox.Release()
	return q.destroy()
}

func (q *QP) destroy() error {
	if q.isClosed {
		return nil
	}
	q.hooks.Closing()
	err := q.queue.Close()
	q.hooks.Closed()
	q.isClosed = true
	q.mailbox.RejectWaiters()
	// Deferred, so that the messages already queued get their Result.
	q.mailbox.Defer(func() { q.system.Root.Stop(q.pid) })
	return err
}
