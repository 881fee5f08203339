package engine

import (
	"log/slog"
	"slices"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/internal/mailbox"
	"github.com/dpeng/dpeng/internal/recovery"
)

// System returns the actor system of the engine's actors.
func (e *Engine) System() *actor.ActorSystem { return e.system }

// newActorSystem creates the system of an engine whose Config.System is nil.
func newActorSystem(logger *slog.Logger) *actor.ActorSystem {
	system := actor.NewActorSystem(
		actor.WithLoggerFactory(func(*actor.ActorSystem) *slog.Logger { return logger }),
		// A dead letter starts a goroutine that runs for this interval, even after Close.
		actor.WithDeadLetterThrottleInterval(time.Millisecond))
	shrinkProcessRegistry(system)

	// Log the panics of actors with protoactor's own mailbox, and every stop by a
	// supervisor. The run-to-completion mailbox logs its own panics, with their stacks.
	system.EventStream.Subscribe(func(event any) {
		if failure, ok := event.(*actor.SupervisorEvent); ok && (failure.Directive == actor.StopDirective || mailbox.Lookup(system, failure.Child) == nil) {
			recovery.SelectLogger(logger).Error("actor panicked", "actor", failure.Child, "reason", failure.Reason, "directive", failure.Directive)
		}
	})
	return system
}

// shrinkProcessRegistry reduces a new system's actor name table to one bucket of 32 maps.
// protoactor has 1,024 buckets, and a map keeps its memory once it has held a name, so
// opening and closing connections would grow the process by 9 MB.
func shrinkProcessRegistry(system *actor.ActorSystem) {
	registry := system.ProcessRegistry.LocalPIDs
	first := registry.LocalPIDs[0]
	for _, bucket := range registry.LocalPIDs[1:] {
		bucket.IterCb(first.Set)
	}
	registry.LocalPIDs = slices.Clone(registry.LocalPIDs[:1])
}
