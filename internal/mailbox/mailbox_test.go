package mailbox_test

import (
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/internal/mailbox"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A testActor is an actor that runs the functions it is sent, and records other
// messages. Only the mailbox's owner may access received.
type testActor struct {
	mailbox.Mailbox
	system   *actor.ActorSystem
	pid      *actor.PID
	logged   assert.Log
	received []string
}

func newTestActor() *testActor {
	s := new(testActor)
	s.system = actor.NewActorSystem(
		actor.WithLoggerFactory(func(*actor.ActorSystem) *slog.Logger { return s.logged.Logger() }),
		actor.WithDeadLetterThrottleInterval(time.Millisecond))
	s.pid = s.Spawn(s.system, "subject", s.receive)
	s.received = nil
	return s
}

func (s *testActor) receive(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case func():
		m()
	case string:
		s.record(m)
	default:
		s.record(fmt.Sprintf("%T", m))
	}
}

func (s *testActor) record(entry string) { s.received = append(s.received, entry) }
func (s *testActor) send(message any)    { s.system.Root.Send(s.pid, message) }

func (s *testActor) expect(t *testing.T, expected ...string) {
	t.Helper()
	assert.Equal(t, "received messages", s.received, expected)
}

func TestIdleActorRunsOnSenderGoroutine(t *testing.T) {
	s := newTestActor()
	s.send("one")
	s.expect(t, "one")
}

func TestBusyActorQueues(t *testing.T) {
	s := newTestActor()
	s.Acquire()
	s.send("one")
	s.send("two")
	s.expect(t)
	assert.Equal(t, "queued", s.UserMessageCount(), 2)
	assert.Equal(t, "TryAcquire", s.TryAcquire(), false)
	s.Release()
	s.expect(t, "one", "two")
	assert.Equal(t, "queued", s.UserMessageCount(), 0)
}

func TestSendToSelfDoesNotRecurse(t *testing.T) {
	s := newTestActor()
	depths := map[int]int{}
	var resend func()
	callCount := 0
	resend = func() {
		depths[runtime.Callers(0, make([]uintptr, 100))]++
		if callCount++; callCount < 1000 {
			s.send(resend)
		}
	}
	s.send(resend)
	assert.Equal(t, "calls by stack depth", slices.Sorted(maps.Values(depths)), []int{1, 999})
}

type batch []any

func (b batch) GetMessages() []any { return b }

func TestMessageBatchIsUnpacked(t *testing.T) {
	s := newTestActor()
	s.send(batch{"one", "two"})
	s.expect(t, "one", "two", "mailbox_test.batch")
}

func TestPanicRestartsAndLosesNoOtherMessage(t *testing.T) {
	s := newTestActor()
	s.send(func() {
		s.send("queued")
		panic("oops")
	})
	s.send("later")
	s.expect(t, "*actor.Restarting", "*actor.Started", "queued", "later")
	assert.Equal(t, "the panic was logged", s.logged.HasLine("actor panicked", "oops"), true)
}

func TestSuspendedActorKeepsItsMessages(t *testing.T) {
	s := newTestActor()
	s.PostSystemMessage(&actor.SuspendMailbox{})
	s.send("one")
	assert.Equal(t, "TryAcquire", s.TryAcquire(), false)
	s.expect(t)
	s.PostSystemMessage(&actor.ResumeMailbox{})
	s.expect(t, "one")
}

func TestStopOvertakesMessagesAndFailsQueuedRequests(t *testing.T) {
	s := newTestActor()
	assert.Equal(t, "Lookup finds the mailbox", mailbox.Lookup(s.system, s.pid) == &s.Mailbox, true)
	s.Acquire()
	future := s.system.Root.RequestFuture(s.pid, "overtaken", assert.Timeout)
	s.system.Root.Stop(s.pid)
	s.Release()
	s.expect(t, "*actor.Stopping", "*actor.Stopped")
	assert.Error(t, future.Wait(), actor.ErrDeadLetter, "")
	assert.Equal(t, "Lookup after the stop", mailbox.Lookup(s.system, s.pid), nil)
}

func TestPostWithCallbackReportsOutcome(t *testing.T) {
	for name, test := range map[string]struct {
		message  any
		stop     bool
		expected mailbox.Outcome
	}{
		"handled":  {"fine", false, mailbox.Handled},
		"panicked": {func() { panic("oops") }, false, mailbox.Failed},
		"stopped":  {"late", true, mailbox.Stopped},
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestActor()
			var results []bool
			onDone := func(handled bool) { results = append(results, handled) }

			s.Acquire()
			assert.Equal(t, "outcome when busy", s.PostWithCallback(test.message, onDone), mailbox.Queued)
			if test.stop {
				s.system.Root.Stop(s.pid)
			}
			assert.Equal(t, "onDone calls while busy", len(results), 0)
			s.Release()
			assert.Equal(t, "outcome when idle", s.PostWithCallback(test.message, onDone), test.expected)
			assert.Equal(t, "onDone calls", results, []bool{test.expected == mailbox.Handled})
		})
	}
}

func TestNoAllocation(t *testing.T) {
	s := newTestActor()
	noop := func() {}
	for name, operation := range map[string]func(){
		"send":    func() { s.send(noop) },
		"post":    func() { s.PostWithCallback(noop, nil) },
		"acquire": func() { s.Acquire(); s.Release() },
		"defer":   func() { s.Acquire(); s.Defer(noop); s.Release() },
		"queue":   func() { s.Acquire(); s.send(noop); s.Release() },
	} {
		assert.Equal(t, "allocations to "+name, testing.AllocsPerRun(1000, operation), 0)
	}
}
