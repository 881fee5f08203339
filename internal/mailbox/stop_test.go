package mailbox_test

import (
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// stopAndPanic queues a Stop, and behind it the Restart that a panic leads to.
func (s *testActor) stopAndPanic() {
	s.system.Root.Stop(s.pid)
	panic("too late")
}

func TestPanicDoesNotRestartStoppedActor(t *testing.T) {
	s := newTestActor()
	s.send(s.stopAndPanic)
	s.expect(t, "*actor.Stopping", "*actor.Stopped")
}

func TestPanicDoesNotUndoAStopThatWaitsForAChild(t *testing.T) {
	s, release := newTestActor(), make(chan struct{})
	s.send(func() { s.Context().Spawn(actor.PropsFromFunc(func(actor.Context) { <-release })) })
	stopped := actor.NewFuture(s.system, assert.Timeout)
	process, _ := s.system.ProcessRegistry.Get(s.pid)
	process.SendSystemMessage(s.pid, &actor.Watch{Watcher: stopped.PID()})
	s.send(s.stopAndPanic)
	close(release)
	assert.OK(t, stopped.Wait())
}
