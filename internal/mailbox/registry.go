package mailbox

import (
	"sync"

	"github.com/asynkron/protoactor-go/actor"
)

// registry maps the registryKey of each live actor that uses a Mailbox to that Mailbox.
// protoactor does not expose an actor's mailbox.
var registry sync.Map

type registryKey struct {
	system *actor.ActorSystem
	id     string
}

// Option gives an actor a Mailbox.
func Option() actor.PropsOption {
	return actor.WithMailbox(func() actor.Mailbox { return new(Mailbox) })
}

// RestartingOption is Option for a root actor that is restarted after every panic.
// protoactor would stop the actor after the 11th panic in 10 s, unless it had a guardian,
// which could never be removed from the actor system.
func RestartingOption() actor.PropsOption {
	return actor.WithMailbox(func() actor.Mailbox { return &Mailbox{alwaysRestarts: true} })
}

// Spawn starts an actor on m. A restart reuses receive, and so keeps its state.
func (m *Mailbox) Spawn(system *actor.ActorSystem, prefix string, receive actor.ReceiveFunc) *actor.PID {
	props := actor.PropsFromFunc(receive, actor.WithMailbox(func() actor.Mailbox { return m }))
	return system.Root.SpawnPrefix(props, prefix)
}

// Lookup returns the Mailbox of pid, or nil if pid has stopped or uses another mailbox type.
func Lookup(system *actor.ActorSystem, pid *actor.PID) *Mailbox {
	found, _ := registry.Load(registryKey{system, pid.GetId()})
	m, _ := found.(*Mailbox)
	return m
}

// Context returns the actor's context. Only the owner may use it.
func (m *Mailbox) Context() actor.Context { return m.self }

// RegisterHandlers binds m to its actor. The dispatcher is unused.
func (m *Mailbox) RegisterHandlers(invoker actor.MessageInvoker, _ actor.Dispatcher) {
	m.invoker, m.self = invoker, invoker.(actor.Context)
	registry.Store(m.key(), m)
}

func (m *Mailbox) key() registryKey { return registryKey{m.self.ActorSystem(), m.self.Self().GetId()} }

// detectStop checks whether the last system message stopped the actor, which protoactor
// shows only by removing it from the process registry.
func (m *Mailbox) detectStop() {
	key := m.key()
	if _, isAlive := key.system.ProcessRegistry.GetLocal(key.id); !isAlive {
		m.isStopped, m.isSuspended = true, false
		registry.CompareAndDelete(key, m)
	}
}
