package mailbox_test

import (
	"runtime"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// The counts are unguarded, so the race detector reports two concurrent owners.
func TestOwnershipIsExclusiveAndPreservesOrder(t *testing.T) {
	const goroutineCount, stepCount = 4, 3000
	s := newTestActor()
	var (
		counts [goroutineCount]int
		total  int
		wg     sync.WaitGroup
	)
	for index := range goroutineCount {
		wg.Go(func() {
			for i := range stepCount {
				step := func() {
					if counts[index] != i {
						t.Errorf("goroutine %d: step is %d, expected %d", index, i, counts[index])
					}
					counts[index]++
					if total++; total%16 == 0 {
						runtime.Gosched()
					}
				}
				if i%3 > 0 {
					s.send(step)
					continue
				}
				s.Acquire()
				step()
				s.Release()
			}
		})
	}
	wg.Wait()
	assert.Equal(t, "steps", total, goroutineCount*stepCount)
}

func TestAcquireWaitsBehindQueuedMessages(t *testing.T) {
	s := newTestActor()
	s.Acquire()
	s.send("before")
	var wg sync.WaitGroup
	wg.Go(func() {
		s.Acquire()
		s.record("acquired")
		s.Release()
	})
	assert.WaitUntil(t, "Acquire to queue", func() bool { return s.UserMessageCount() == 2 })
	s.send("after")
	s.Release()
	wg.Wait()
	s.expect(t, "before", "acquired", "after")
}

func TestAcquireFailsAfterRejectWaiters(t *testing.T) {
	s := newTestActor()
	s.Acquire()
	defer s.Release()
	s.RejectWaiters()
	assert.Equal(t, "Acquire", s.Acquire(), false)
}

func TestRejectWaitersUnblocksQueuedAcquire(t *testing.T) {
	s := newTestActor()
	s.Acquire()
	result := make(chan bool)
	go func() { result <- s.Acquire() }()
	assert.WaitUntil(t, "Acquire to queue", func() bool { return s.UserMessageCount() == 1 })
	s.send("behind the waiter")
	s.RejectWaiters()
	assert.Equal(t, "Acquire", assert.Receive(t, "Acquire to return", result), false)
	s.Release()
	s.expect(t, "behind the waiter")
}

func TestIsolatedReleaseDoesNotWaitForMessagesOrCallbacks(t *testing.T) {
	s := newTestActor()
	s.Isolate()
	for name, schedule := range map[string]func(func()){"message": func(f func()) { s.send(f) }, "callback": s.Defer} {
		released, done := make(chan struct{}), make(chan bool, 1)
		s.Acquire()
		schedule(func() {
			select {
			case <-released:
				done <- true
			case <-assert.Context(t).Done():
				done <- false
			}
		})
		s.Release()
		close(released)
		assert.Equal(t, "Release returned before the "+name+" finished", <-done, true)
	}
}

func TestDeferredCallbacksRunInOrderAfterRelease(t *testing.T) {
	s := newTestActor()
	s.Acquire()
	s.Defer(func() {
		s.send(func() { s.Defer(func() { s.record("deferred by a later owner") }) })
		s.send("first")
	})
	s.Defer(func() { s.record("second") })
	s.send("queued")
	s.Release()
	s.expect(t, "queued", "first", "second", "deferred by a later owner")
}
