package enginetest

import (
	"fmt"
	"sync"
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// ActorKind selects how an actor is scheduled.
type ActorKind string

// The kinds of actor.
const (
	RunToCompletion ActorKind = "run to completion"
	Ordinary        ActorKind = "ordinary"
)

// ForEachActorKind runs test as a subtest for each kind of actor.
func ForEachActorKind(t *testing.T, test func(*testing.T, ActorKind)) {
	t.Helper()
	for _, kind := range []ActorKind{RunToCompletion, Ordinary} {
		t.Run(string(kind), func(t *testing.T) { test(t, kind) })
	}
}

// Spawn starts an actor of kind k in e's system.
func (k ActorKind) Spawn(tb testing.TB, e *engine.Engine, receive actor.ReceiveFunc) *actor.PID {
	tb.Helper()
	if k == Ordinary {
		return e.System().Root.Spawn(actor.PropsFromFunc(receive))
	}
	return assert.Must(e.Spawn(receive))(tb)
}

// channelCapacity exceeds what any test leaves unread, so that a recorder never blocks.
const channelCapacity = 1 << 12

// Recorder is an actor that records what it receives in channels.
type Recorder struct {
	PID         *actor.PID
	Completions chan hw.Completion
	Messages    chan any // other messages, except protoactor's own

	tb testing.TB
}

// NewRecorder starts a recorder. It calls hook, unless nil, after it has recorded each
// completion.
func NewRecorder(tb testing.TB, e *engine.Engine, kind ActorKind, hook func(*hw.Completion)) *Recorder {
	tb.Helper()
	in := &Recorder{Completions: make(chan hw.Completion, channelCapacity), Messages: make(chan any, channelCapacity), tb: tb}
	in.PID = kind.Spawn(tb, e, func(ctx actor.Context) {
		switch m := ctx.Message().(type) {
		case *cq.Batch:
			for c := range m.All() {
				if in.Completions <- *c; hook != nil {
					hook(c)
				}
			}
		case actor.SystemMessage, actor.AutoReceiveMessage, *cq.Receipt:
		default:
			in.Messages <- m
		}
	})
	return in
}

// NextCompletion waits for a completion.
func (in *Recorder) NextCompletion() hw.Completion {
	in.tb.Helper()
	return assert.Receive(in.tb, "a completion", in.Completions)
}

// ExpectCompletions waits for one completion per ID, in that order, each with the given status.
func (in *Recorder) ExpectCompletions(status hw.Status, ids ...uint64) {
	in.tb.Helper()
	for _, id := range ids {
		if c := in.NextCompletion(); c.ID != id || c.Status != status {
			in.tb.Fatalf("request %d completed with %q, expected request %d with %q", c.ID, c.Status, id, status)
		}
	}
}

// ExpectNoMore fails the test if anything is unread.
func (in *Recorder) ExpectNoMore() {
	in.tb.Helper()
	select {
	case c := <-in.Completions:
		in.tb.Fatalf("unexpected completion %+v", c)
	case m := <-in.Messages:
		in.tb.Fatalf("unexpected message %#v", m)
	default:
	}
}

// NextMessage waits for the next recorded message, which must be a T.
func NextMessage[T any](in *Recorder) (m T) {
	in.tb.Helper()
	actual := assert.Receive(in.tb, fmt.Sprintf("a %T", m), in.Messages)
	m, ok := actual.(T)
	if !ok {
		in.tb.Fatalf("message is %#v, expected a %T", actual, m)
	}
	return m
}

// NewBlockingHook returns a hook that blocks its handler until release is called, or the
// test ends. Call it after Open, so that the engine can close.
func NewBlockingHook(tb testing.TB) (hook func(*hw.Completion), release func()) {
	released := make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	tb.Cleanup(release)
	return func(*hw.Completion) { <-released }, release
}
