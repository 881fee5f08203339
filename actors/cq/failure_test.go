package cq_test

import (
	"slices"
	"testing"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestPanicInMidBatchLosesNoCompletion(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		s := newSource(t, engine.Config{Batch: 8, Logger: new(assert.Log).Logger()})
		panicking := s.Subscribe(kind, func(c *hw.Completion) {
			if slices.Contains([]uint64{0, 3, 4, 7, 19}, c.ID) { // first, consecutive and last in a batch
				panic("oops")
			}
		})
		healthy := s.SubscribeRecorder()
		for _, ids := range [][]uint64{enginetest.MakeIDs(0, 20), {20}} {
			s.PostRecvs(ids...)
			panicking.ExpectCompletions(hw.Flushed, ids...)
			healthy.ExpectCompletions(hw.Flushed, ids...)
		}
		enginetest.Close(t, s.Engine)
		panicking.ExpectNoMore()
		healthy.ExpectNoMore()
	})
}

// The subscriber panics on every receipt, and in the middle of some batches too.
func TestPanicOnReceiptDoesNotStallDelivery(t *testing.T) {
	s := newSource(t, engine.Config{Batch: 4, Logger: new(assert.Log).Logger()})
	ids, consumed := enginetest.MakeIDs(0, 100), make(chan uint64, 200)
	subscriber := actor.PropsFromFunc(func(ctx actor.Context) {
		switch m := ctx.Message().(type) {
		case *cq.Batch:
			for c := range m.All() {
				if consumed <- c.ID; c.ID%7 == 0 {
					panic("oops")
				}
			}
		case *cq.Receipt:
			panic("unknown message")
		}
	})
	s.Engine.System().Root.Spawn(actor.PropsFromFunc(func(ctx actor.Context) {
		if _, ok := ctx.Message().(*actor.Started); ok {
			_ = s.CQ.Subscribe(ctx.Spawn(subscriber)) // The assertions below detect a failure.
		}
	}, actor.WithSupervisor(actor.RestartingSupervisorStrategy())))

	s.PostRecvs(ids...)
	for _, id := range ids {
		assert.Equal(t, "ID", assert.Receive(t, "a completion", consumed), id)
	}
	enginetest.Close(t, s.Engine)
	assert.Equal(t, "surplus completions", len(consumed), 0)
}

// The subscriber is stopped at its eleventh panic.
func TestUnconsumedCompletionsGoToNextSubscriber(t *testing.T) {
	for _, when := range []string{"before", "after"} {
		t.Run("subscribed "+when, func(t *testing.T) {
			enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
				s := newSource(t, engine.Config{Logger: new(assert.Log).Logger()})
				ids := enginetest.MakeIDs(0, 20)
				s.PostRecvs(ids...)
				next := enginetest.NewRecorder(t, s.Engine, kind, nil)
				var failingPID *actor.PID
				failing := enginetest.NewRecorder(t, s.Engine, kind, func(c *hw.Completion) {
					if when == "before" && c.ID == 10 {
						_ = s.CQ.Subscribe(next.PID) // Expect detects a failure.
					}
					if c.ID == 10 && kind == enginetest.RunToCompletion { // protoactor's default supervisor stops the other kind.
						s.Engine.System().Root.Stop(failingPID)
					}
					panic("oops")
				})
				failingPID = failing.PID
				assert.OK(t, s.CQ.Subscribe(failing.PID))
				failing.ExpectCompletions(hw.Flushed, ids[:11]...)
				if when == "after" {
					assert.OK(t, s.Engine.System().Root.StopFuture(failing.PID).Wait())
					assert.OK(t, s.CQ.Subscribe(next.PID))
				}
				next.ExpectCompletions(hw.Flushed, ids[11:]...)
				failing.ExpectNoMore()
			})
		})
	}
}

func TestStoppedSubscriberConsumesNoCompletion(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		s := newSource(t, engine.Config{})
		s.PostRecvs(1, 2)
		stopped := kind.Spawn(t, s.Engine, func(actor.Context) {})
		assert.OK(t, s.Engine.System().Root.StopFuture(stopped).Wait())
		assert.OK(t, s.CQ.Subscribe(stopped))
		s.SubscribeRecorder().ExpectCompletions(hw.Flushed, 1, 2)
	})
}

// protoactor notifies no watcher of an actor that panics on Stopped.
func TestSubscriberThatStopsWithoutTerminatedIsRemoved(t *testing.T) {
	for kind, options := range map[enginetest.ActorKind][]actor.PropsOption{enginetest.RunToCompletion: {engine.RunToCompletion()}, enginetest.Ordinary: nil} {
		t.Run(string(kind), func(t *testing.T) {
			s := newSource(t, engine.Config{})
			root := s.Engine.System().Root
			pid := root.Spawn(actor.PropsFromFunc(func(ctx actor.Context) {
				if _, ok := ctx.Message().(*actor.Stopped); ok {
					panic("oops")
				}
			}, options...))
			assert.OK(t, s.CQ.Subscribe(pid))
			in := s.SubscribeRecorder()
			s.PostRecvs(1)
			in.ExpectCompletions(hw.Flushed, 1)
			root.Stop(pid)
			for id := range uint64(3) {
				s.PostRecvs(id)
				in.ExpectCompletions(hw.Flushed, id)
			}
		})
	}
}

// The supervisor always restarts the subscriber, so only the CQ can end the redelivery loop.
func TestOrdinarySubscriberThatNeverConsumesBacksOffAndLetsCQClose(t *testing.T) {
	var logged assert.Log
	s := newSource(t, engine.Config{Logger: logged.Logger()})
	deliveryTimes := make(chan time.Time, 1<<10)
	subscriber := actor.PropsFromFunc(func(ctx actor.Context) {
		if _, ok := ctx.Message().(*cq.Batch); ok {
			deliveryTimes <- time.Now()
			panic("bug before Next")
		}
	})
	s.Engine.System().Root.Spawn(actor.PropsFromFunc(func(ctx actor.Context) {
		if _, ok := ctx.Message().(*actor.Started); ok {
			_ = s.CQ.Subscribe(ctx.Spawn(subscriber)) // The assertions below detect a failure.
		}
	}, actor.WithSupervisor(actor.RestartingSupervisorStrategy())))

	s.PostRecvs(1)
	var previous, last time.Time
	for range 13 {
		previous, last = last, assert.Receive(t, "a delivery", deliveryTimes)
	}
	if delay, expected := last.Sub(previous), 10*time.Microsecond<<12; delay < expected {
		t.Errorf("the 12th redelivery was delayed by %v, expected at least %v", delay, expected)
	}
	enginetest.Close(t, s.Engine)
	assert.Equal(t, "the undelivered completion was logged", logged.HasLine("dropped a subscriber", "completions=1"), true)
}
