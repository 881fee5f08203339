// Package mailbox is a protoactor mailbox that runs its actor to completion on the
// sender's goroutine.
//
// At most one goroutine owns an actor at a time. A sender that finds the actor idle
// acquires ownership and invokes Receive immediately. Any other sender pushes its message
// onto a lock-free queue, which the owner drains before it releases ownership. An actor is
// therefore never re-entered, and has no goroutine of its own.
package mailbox

import (
	"sync"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/mpsc"
)

// The values of Mailbox.state.
const (
	stateIdle    = iota
	stateRunning // a goroutine owns the actor
	statePending // as stateRunning, and the owner must drain the queues before releasing
)

// An envelope is one queued message, or marks the queue position of a call of Acquire.
type envelope struct {
	message  any
	onDone   func(isHandled bool) // see PostWithCallback
	isSystem bool
	isWaiter bool // ownership passes to the first of Mailbox.waiters
}

var envelopePool = sync.Pool{New: func() any { return new(mpsc.Node[envelope]) }}

// A Mailbox implements [actor.Mailbox]. The zero value is ready for use.
//
// Lock order: ownership, then mu. No other code is called while mu is held.
type Mailbox struct {
	state          atomic.Uint32
	user, system   mpsc.Queue[envelope]
	userCount      atomic.Int64 // envelopes in user
	alwaysRestarts bool         // see RestartingOption
	isIsolated     bool         // see Isolate

	// Guarded by ownership.
	invoker     actor.MessageInvoker
	self        actor.Context
	isSuspended bool
	isStopping  bool // the actor has received a Stop
	isStopped   bool
	hasDeferred bool // Defer was called since ownership was last released

	// mu guards the remaining fields.
	mu                 sync.Mutex
	waiters            fifo.Queue[chan bool] // blocked calls of Acquire; each receives its result
	rejectsWaiters     bool
	deferred           fifo.Queue[func()]
	readyCallbackCount int  // prefix of deferred whose owners have released ownership
	isRunningCallback  bool // a goroutine is running that prefix
}

// PostUserMessage delivers message, immediately if the actor is idle.
func (m *Mailbox) PostUserMessage(message any) {
	if batch, ok := actor.UnwrapEnvelopeMessage(message).(actor.MessageBatch); ok {
		for _, element := range batch.GetMessages() {
			m.PostUserMessage(element)
		}
	}
	m.PostWithCallback(message, nil)
}

// An Outcome is the result of [Mailbox.PostWithCallback].
type Outcome uint8

// The outcomes.
const (
	Handled Outcome = iota // Receive returned
	Failed                 // Receive panicked
	Stopped                // the actor had stopped, and did not receive the message
	Queued                 // onDone will report the result
)

// PostWithCallback posts a message that the sender reuses afterwards. If the outcome is
// [Queued], onDone, unless nil, is called once the actor no longer uses message.
func (m *Mailbox) PostWithCallback(message any, onDone func(isHandled bool)) Outcome {
	if !m.TryAcquire() {
		m.enqueue(&m.user, envelope{message: message, onDone: onDone})
		return Queued
	}
	outcome := Failed
	if m.invokeUser(message) {
		outcome = Handled
	} else if m.isStopped {
		outcome = Stopped
	}
	m.Release()
	return outcome
}

// PostSystemMessage is like PostUserMessage, but has priority over user messages.
func (m *Mailbox) PostSystemMessage(message any) {
	m.enqueue(&m.system, envelope{message: message, isSystem: true})
}

// Start does nothing: there is no goroutine to start.
func (m *Mailbox) Start() {}

// UserMessageCount returns the number of queued user messages and calls of Acquire.
func (m *Mailbox) UserMessageCount() int { return int(m.userCount.Load()) }

// enqueue pushes e onto queue, and drains the queues if the actor has no owner.
func (m *Mailbox) enqueue(queue *mpsc.Queue[envelope], e envelope) {
	node := envelopePool.Get().(*mpsc.Node[envelope])
	node.Value = e
	if queue == &m.user {
		m.userCount.Inc()
	}
	queue.Push(node)
	if m.state.Swap(statePending) == stateIdle {
		m.Release()
	}
}

// drain handles the queued envelopes. It returns false if it transferred ownership: to a
// waiter or, unless mayInvoke is set, to a new goroutine.
func (m *Mailbox) drain(mayInvoke bool) bool {
	for {
		node := m.system.Pop()
		if node == nil && !m.isSuspended {
			if node = m.user.Pop(); node != nil {
				m.userCount.Dec()
			}
		}
		if node == nil {
			return true
		}
		switch e := releaseNode(node); {
		case e.isWaiter:
			if m.transferToWaiter() {
				return false
			}
		case mayInvoke:
			m.invoke(e)
		default:
			go func() {
				m.invoke(e)
				m.drainAndRelease(true)
			}()
			return false
		}
	}
}

// releaseNode returns node to envelopePool, and its envelope to the caller.
func releaseNode(node *mpsc.Node[envelope]) envelope {
	e := node.Value
	node.Value = envelope{}
	envelopePool.Put(node)
	return e
}
