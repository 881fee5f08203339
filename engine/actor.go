package engine

import (
	"fmt"
	"maps"
	"sync"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/mailbox"
	"github.com/dpeng/dpeng/internal/recovery"
)

// RunToCompletion gives an actor the mailbox of the engine's own actors. An idle actor
// then runs immediately on the sender's goroutine (a poller's, for completions) without
// allocating. A busy actor queues the message.
//
// As the target of a future's PipeTo or of ReenterAfter, the actor may run while protoactor
// holds that future's lock. It must then use the result that it is given, and not
// call the future's Result or Wait.
func RunToCompletion() actor.PropsOption { return mailbox.Option() }

// Spawn starts a run-to-completion actor that stops when the engine closes. After each
// panic, which is logged, it is restarted with the same receive function.
func (e *Engine) Spawn(receive actor.ReceiveFunc) (*actor.PID, error) {
	if receive == nil {
		return nil, fmt.Errorf("%w: the receive function is nil", hw.ErrInvalid)
	}
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	// Started is delivered inside Root.Spawn, and its handler may call Close.
	a := &spawnedActor{engine: e, receive: receive, stopped: make(chan struct{}), endCreate: sync.OnceFunc(e.pendingCreates.Done)}
	props := actor.PropsFromProducer(func() actor.Actor { return a }, mailbox.RestartingOption())
	return e.system.Root.Spawn(props), nil
}

// A spawnedActor wraps an application's actor, and keeps it in engine.actors while it runs.
type spawnedActor struct {
	engine     *Engine
	receive    actor.ReceiveFunc
	stopped    chan struct{}
	endCreate  func() // ends Spawn's beginCreate, once
	isStopping bool
}

func (a *spawnedActor) Receive(ctx actor.Context) {
	switch ctx.Message().(type) {
	case *actor.Started:
		addToRegistry(a.engine, a.engine.actors, a, ctx.Self())
		a.endCreate()
		defer recoverLifecyclePanic(ctx, "starting")
	case *actor.Restarting:
		defer recoverLifecyclePanic(ctx, "restarting")
	case *actor.Stopping:
		a.isStopping = true
		defer recoverLifecyclePanic(ctx, "stopping")
	case *actor.Terminated:
		if a.isStopping { // protoactor completes the stop after delivering the last child's Terminated.
			defer recoverLifecyclePanic(ctx, "stopping")
		}
	case *actor.Stopped:
		defer close(a.stopped)
		defer removeFromRegistry(a.engine, a.engine.actors, a)
		defer recoverLifecyclePanic(ctx, "stopping")
	}
	a.receive(ctx)
}

// recoverLifecyclePanic only logs a panic. Escalating it would restart the actor in a
// loop, or leave it partially stopped.
func recoverLifecyclePanic(ctx actor.Context, stage string) {
	if reason := recover(); reason != nil {
		recovery.LogPanic(ctx.Logger(), "actor panicked while "+stage, reason, "actor", ctx.Self())
	}
}

// stopActors stops the actors from Spawn, and waits until their handlers have returned.
func (e *Engine) stopActors() {
	e.mu.Lock()
	actors := maps.Clone(e.actors)
	e.mu.Unlock()
	for a, pid := range actors {
		e.system.Root.Stop(pid)
		<-a.stopped
	}
}
