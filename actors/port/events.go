package port

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/recovery"
)

// An Event reports a change to a port, and is sent as a pointer. A new subscriber first
// receives an [hw.EventPortActive] or [hw.EventPortDown] for the current state.
type Event struct {
	Port *Port
	Kind hw.EventKind
	Info hw.PortInfo // after the change
}

// The messages that the actor accepts, as pointers. Each does what the method of the same name does.
type (
	// Subscribe sends the events to PID.
	Subscribe struct{ PID *actor.PID }
	// Unsubscribe ends PID's subscription.
	Unsubscribe struct{ PID *actor.PID }
)

// Subscribe sends the port's events to pid until Unsubscribe is called or pid stops.
// Subscribing pid again has no effect.
func (p *Port) Subscribe(pid *actor.PID) { p.mailbox.PostUserMessage(&Subscribe{pid}) }

// Unsubscribe ends pid's subscription.
func (p *Port) Unsubscribe(pid *actor.PID) { p.mailbox.PostUserMessage(&Unsubscribe{pid}) }

func (p *Port) receive(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case *Subscribe:
		if m.PID == nil || p.subscribers.Contains(m.PID) {
			return
		}
		p.subscribers.Add(m.PID)
		p.sendSystemMessage(m.PID, &actor.Watch{Watcher: p.pid})
		if p.info.State == hw.PortActive {
			p.sendEvent(m.PID, hw.EventPortActive)
		} else {
			p.sendEvent(m.PID, hw.EventPortDown)
		}
	case *Unsubscribe:
		if m.PID != nil && p.subscribers.Remove(m.PID) {
			p.sendSystemMessage(m.PID, &actor.Unwatch{Watcher: p.pid})
		}
	case *actor.Terminated:
		p.subscribers.Remove(m.Who)
	case hw.Event:
		if err := p.refreshInfo(); err != nil {
			recovery.GuardLogger(ctx.Logger()).Error("query port", "port", p.num, "error", err)
		}
		for _, pid := range p.subscribers.Values() {
			p.sendEvent(pid, m.Kind)
		}
	case *actor.Stopping:
		p.isStopped = true
		p.mailbox.RejectWaiters()
		for _, pid := range p.subscribers.Values() {
			p.sendSystemMessage(pid, &actor.Unwatch{Watcher: p.pid})
		}
	}
}

// sendSystemMessage sends a Watch or Unwatch after ownership is released, because it too
// may run the subscriber on this goroutine.
func (p *Port) sendSystemMessage(subscriber *actor.PID, message actor.SystemMessage) {
	p.mailbox.Defer(func() {
		process, _ := p.system.ProcessRegistry.Get(subscriber)
		process.SendSystemMessage(subscriber, message)
	})
}

// sendEvent sends an event after ownership is released, because the subscriber may run on
// this goroutine and call Info.
func (p *Port) sendEvent(subscriber *actor.PID, kind hw.EventKind) {
	event := &Event{Port: p, Kind: kind, Info: p.info.Clone()}
	p.mailbox.Defer(func() { p.system.Root.Send(subscriber, event) })
}
