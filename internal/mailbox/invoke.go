package mailbox

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/internal/recovery"
)

func (m *Mailbox) invoke(e envelope) {
	if e.isSystem {
		m.invokeSystem(e.message)
	} else if isHandled := m.invokeUser(e.message); e.onDone != nil {
		e.onDone(isHandled)
	}
}

func (m *Mailbox) invokeUser(message any) (isHandled bool) {
	if m.isStopped {
		m.sendToDeadLetters(message)
		return false
	}
	defer func() {
		if !isHandled {
			m.escalatePanic(recover(), message)
		}
	}()
	m.invoker.InvokeUserMessage(message)
	return true
}

// sendToDeadLetters makes protoactor respond to a request that was queued when the actor stopped.
func (m *Mailbox) sendToDeadLetters(message any) {
	if actor.UnwrapEnvelopeSender(message) != nil {
		m.self.ActorSystem().DeadLetter.SendUserMessage(m.self.Self(), message)
	}
}

func (m *Mailbox) invokeSystem(message any) {
	defer func() {
		m.escalatePanic(recover(), message)
		m.detectStop()
	}()
	switch message.(type) {
	case *actor.SuspendMailbox:
		m.isSuspended = !m.isStopped
	case *actor.ResumeMailbox:
		m.isSuspended = false
	case *actor.Stop:
		m.invoker.InvokeSystemMessage(message)
		m.isStopping = true
	case *actor.Restart:
		if !m.isStopping { // protoactor would cancel the stop, or restart a stopped actor.
			m.invoker.InvokeSystemMessage(message)
		}
	default:
		m.invoker.InvokeSystemMessage(message)
	}
}

// escalatePanic logs the panic value reason, unless it is nil, and then either notifies the
// actor's supervisor or, with m.alwaysRestarts, restarts the actor.
func (m *Mailbox) escalatePanic(reason, message any) {
	if reason == nil {
		return
	}
	recovery.LogPanic(m.self.Logger(), "actor panicked", reason, "actor", m.self.Self())
	if !m.alwaysRestarts {
		m.invoker.EscalateFailure(reason, message)
		return
	}
	m.isSuspended = !m.isStopped
	m.self.ActorSystem().EventStream.Publish(&actor.SupervisorEvent{Child: m.self.Self(), Reason: reason, Directive: actor.RestartDirective})
	m.PostSystemMessage(new(actor.Restart))
}
