package cq_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// newSource returns a side whose receives complete immediately, because its QP has failed.
func newSource(t *testing.T, cfg engine.Config) *enginetest.QPFixture {
	t.Helper()
	s := enginetest.NewQPFixture(t, enginetest.Open(t, cfg), engine.QPConfig{})
	assert.OK(t, s.QP.Flush())
	return s
}

func TestCompletionsWaitForASubscriber(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		s := newSource(t, engine.Config{})
		s.PostRecvs(1, 2, 3)
		s.Subscribe(kind, nil).ExpectCompletions(hw.Flushed, 1, 2, 3)
	})
}

func TestEverySubscriberGetsEveryCompletionOnce(t *testing.T) {
	s := newSource(t, engine.Config{Batch: 7, Pollers: 2})
	var all []*enginetest.Recorder
	for _, kind := range []enginetest.ActorKind{enginetest.RunToCompletion, enginetest.Ordinary, enginetest.RunToCompletion, enginetest.Ordinary} {
		in := s.Subscribe(kind, nil)
		s.Engine.System().Root.Send(s.CQ.PID(), &cq.Subscribe{PID: in.PID}) // A second Subscribe has no effect.
		all = append(all, in)
	}
	for round := range uint64(10) {
		ids := enginetest.MakeIDs(100*round, 100)
		s.PostRecvs(ids...)
		for _, in := range all {
			in.ExpectCompletions(hw.Flushed, ids...)
		}
	}
	enginetest.Close(t, s.Engine)
	for _, in := range all {
		in.ExpectNoMore()
	}
}

func TestOneSubscriberServesManyCQs(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		const cqCount, completionCount = 4, 100
		e := enginetest.Open(t, engine.Config{Batch: 3, Pollers: 3})
		in := enginetest.NewRecorder(t, e, kind, func(*hw.Completion) { runtime.Gosched() })
		actual, expected := map[hw.QPN][]uint64{}, map[hw.QPN][]uint64{}
		for range cqCount {
			s := enginetest.NewQPFixture(t, e, engine.QPConfig{})
			expected[s.QP.Num()] = enginetest.MakeIDs(0, completionCount)
			s.PostRecvs(expected[s.QP.Num()]...)
			assert.OK(t, errors.Join(s.CQ.Subscribe(in.PID), s.QP.Flush()))
		}
		for range cqCount * completionCount {
			c := in.NextCompletion()
			actual[c.QPN] = append(actual[c.QPN], c.ID)
		}
		assert.Equal(t, "IDs by QP", actual, expected)
	})
}

func TestOrdinarySubscriberOwnsItsBatches(t *testing.T) {
	s := newSource(t, engine.Config{Batch: 2})
	s.PostRecvs(1, 2, 3, 4, 5)
	kept := make(chan *cq.Batch, 3)
	assert.OK(t, s.CQ.Subscribe(enginetest.Ordinary.Spawn(t, s.Engine, func(ctx actor.Context) {
		if batch, ok := ctx.Message().(*cq.Batch); ok {
			kept <- batch
		}
	})))
	enginetest.Close(t, s.Engine)

	for _, expected := range [][]uint64{{1, 2}, {3, 4}, {5}} {
		batch := assert.Receive(t, "a batch", kept)
		var ids []uint64
		for c := range batch.All() {
			ids = append(ids, c.ID)
		}
		assert.Equal(t, "IDs", ids, expected)
		assert.Equal(t, "Len, CQ and Next", []any{batch.Len(), batch.CQ == s.CQ, batch.Next() == nil}, []any{len(expected), true, true})
	}
}

// A slow subscriber has one batch in flight. The other completions stay in the CQ,
// so the receive queue fills.
func TestSlowSubscriberAppliesBackpressure(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		const batch, depth = 4, 128
		s := newSource(t, engine.Config{Batch: batch})
		ids := enginetest.MakeIDs(0, 2*depth)
		s.PostRecvs(ids[:depth]...)
		block, release := enginetest.NewBlockingHook(t)
		slow := s.Subscribe(kind, block)
		slow.ExpectCompletions(hw.Flushed, 0)

		other := enginetest.NewQPFixture(t, s.Engine, engine.QPConfig{})
		assert.OK(t, other.QP.Flush())
		otherInbox := other.SubscribeRecorder()
		for id := range uint64(20) { // Make the pollers run many passes.
			other.PostRecvs(id)
			otherInbox.ExpectCompletions(hw.Flushed, id)
		}
		n, err := s.QP.PostRecv(s.MakeRecvWRs(ids[depth:]...))
		assert.Error(t, err, hw.ErrQueueFull, "receive queue")
		assert.Equal(t, "slots freed", n, batch)

		release()
		slow.ExpectCompletions(hw.Flushed, ids[1:depth+batch]...)
	})
}

func TestUnsubscribe(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		s := newSource(t, engine.Config{})
		unsubscribed, subscribed := s.Subscribe(kind, nil), s.SubscribeRecorder()
		s.PostRecvs(1)
		unsubscribed.ExpectCompletions(hw.Flushed, 1)

		// The response to a Touch shows that the CQ has handled the earlier messages.
		assert.OK(t, s.CQ.Unsubscribe(unsubscribed.PID))
		assert.OK(t, s.Engine.System().Root.RequestFuture(s.CQ.PID(), &actor.Touch{}, assert.Timeout).Wait())
		s.PostRecvs(2)
		subscribed.ExpectCompletions(hw.Flushed, 1, 2)
		enginetest.Close(t, s.Engine)
		unsubscribed.ExpectNoMore()
	})
}

// mockCQ calls onPoll at the start of the next poll, which then returns one completion.
type mockCQ struct {
	hw.CQ
	onPoll func()
}

func (q *mockCQ) Poll(dst []hw.Completion) (int, error) {
	if q.onPoll == nil {
		return 0, nil
	}
	q.onPoll()
	q.onPoll, dst[0] = nil, hw.Completion{ID: 1}
	return 1, nil
}

// manualScheduler leaves the polling to the test.
type manualScheduler struct{ engineapi.Scheduler }

func (manualScheduler) Wake() {}

func TestSubscribeDuringPollMissesNoCompletion(t *testing.T) {
	e, queue := enginetest.Open(t, engine.Config{}), new(mockCQ)
	c := engineapi.SpawnCQ(e.System(), queue, manualScheduler{}, 1).(*cq.CQ)
	early := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	late := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	assert.OK(t, c.Subscribe(early.PID))
	queue.onPoll = func() { assert.OK(t, c.Subscribe(late.PID)) }
	assert.WaitUntil(t, "a poll that finds nothing", func() bool { return !engineapi.ControlCQ(c).Poll(false) })
	assert.Equal(t, "completions of each", []int{len(early.Completions), len(late.Completions)}, []int{1, 1})
}

func TestCloseDeliversRemainingCompletions(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		s := newSource(t, engine.Config{Batch: 1})
		block, release := enginetest.NewBlockingHook(t)
		in := s.Subscribe(kind, block)
		s.PostRecvs(1, 2, 3)
		in.ExpectCompletions(hw.Flushed, 1)
		assert.OK(t, errors.Join(s.QP.Close(), s.CQ.Close()))
		select {
		case <-s.CQ.Done():
			t.Fatal("the CQ closed with completions undelivered")
		default:
		}
		release()
		assert.Receive(t, "the CQ to close", s.CQ.Done())
		assert.Equal(t, "completions delivered by then", len(in.Completions), 2)
	})
}
