package engine_test

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/internal/poller"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// The application posts under a mutex that its event handler and its capture callback lock.
func TestPostNeverRunsApplicationCode(t *testing.T) {
	for range 20 {
		var mutex sync.Mutex
		device, eventReceived := enginetest.NewShmDeviceName(), make(chan struct{}, 1)
		local := enginetest.Open(t, engine.Config{Device: device, Capture: func(hw.LinkLayer, []byte) {
			mutex.Lock()
			defer mutex.Unlock()
		}})
		events := assert.Must(local.Spawn(func(ctx actor.Context) {
			if _, ok := ctx.Message().(*qp.Event); ok {
				mutex.Lock()
				defer mutex.Unlock()
				eventReceived <- struct{}{}
			}
		}))(t)
		a := enginetest.NewQPFixture(t, local, engine.QPConfig{Events: events})
		b := a.ConnectPeer(enginetest.Open(t, engine.Config{Device: device}), engine.QPConfig{})
		sent := a.SubscribeRecorder()
		mutex.Lock()
		assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 1)))(t)
		mutex.Unlock()
		sent.ExpectCompletions(hw.Success, 1)

		ctx, stop := context.WithCancel(t.Context())
		var posting sync.WaitGroup
		posting.Go(func() {
			for ctx.Err() == nil {
				mutex.Lock()
				_, _ = a.QP.PostRecv(nil)
				mutex.Unlock()
			}
		})
		enginetest.Close(t, b.Engine)
		assert.Receive(t, "the QP's event", eventReceived)
		stop()
		posting.Wait()
	}
}

// redirectDefaultLogger makes slog.Default write to the returned log until the test ends.
func redirectDefaultLogger(t *testing.T) *assert.Log {
	logged, previous := new(assert.Log), slog.Default()
	slog.SetDefault(logged.Logger())
	t.Cleanup(func() { slog.SetDefault(previous) })
	return logged
}

func TestHandlerThatAlwaysPanicsGetsEveryCompletionAndIsLogged(t *testing.T) {
	logged := redirectDefaultLogger(t)
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	sent := a.Subscribe(enginetest.RunToCompletion, func(*hw.Completion) { panic("application bug") })
	ids := enginetest.MakeIDs(0, 100)
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), ids...)))(t)
	sent.ExpectCompletions(hw.Success, ids...)
	assert.Equal(t, "the panic and its stack were logged", logged.HasLine("actor panicked", "application bug", "handler_test.go"), true)

	received := b.Subscribe(enginetest.Ordinary, func(*hw.Completion) { panic("bug of an ordinary actor") })
	b.PostRecvs(1)
	a.PostSends(1)
	received.ExpectCompletions(hw.Success, 1)
	assert.WaitUntil(t, "the log of an ordinary actor's panic", func() bool { return logged.HasLine("bug of an ordinary actor") })
}

func TestPanicBeforeNextLosesNoCompletion(t *testing.T) {
	var logged assert.Log
	a, b := enginetest.NewConnectedPair(t, engine.Config{Logger: logged.Logger()})
	panicCount, ids := 0, make(chan uint64, 1)
	assert.OK(t, a.CQ.Subscribe(assert.Must(a.Engine.Spawn(func(ctx actor.Context) {
		switch batch := ctx.Message().(type) {
		case *actor.Started, *actor.Restarting:
			panic("bug at startup")
		case *cq.Batch:
			if panicCount++; panicCount != 12 {
				panic("bug before Next")
			}
			ids <- batch.Next().ID
		}
	}))(t)))
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 7)))(t)
	assert.Equal(t, "ID", assert.Receive(t, "the completion", ids), 7)

	a.PostRecvs(8) // The handler never consumes its flushed completion.
	enginetest.Close(t, a.Engine)
	assert.Equal(t, "the undelivered completion was logged", logged.HasLine("dropped a subscriber", "completions=1"), true)
}

func TestPanicsInCaptureAndAlarmCallbacksAreRecovered(t *testing.T) {
	hwtest.CheckLeaks(t)
	logged := redirectDefaultLogger(t)
	a, b := enginetest.NewConnectedPair(t, engine.Config{Capture: func(hw.LinkLayer, []byte) { panic("capture bug") }})
	assert.Must(a.Engine.NewAlarm(func() { panic("alarm bug") }))(t).Set(time.Now())
	sent := a.Subscribe(enginetest.RunToCompletion, func(c *hw.Completion) {
		if c.ID < 10 {
			_, _ = a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), c.ID+1)) // Expect reports a failure.
		}
	})
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 0)))(t)
	sent.ExpectCompletions(hw.Success, enginetest.MakeIDs(0, 11)...)
	assert.WaitUntil(t, "both panics in the log", func() bool { return logged.HasLine("capture bug") && logged.HasLine("alarm bug") })
}

func TestBlockedPollersAreReplacedUpToALimit(t *testing.T) {
	var logged assert.Log
	const handlerCount = poller.MaxBlocked + 20
	e := enginetest.Open(t, engine.Config{Pollers: 8, Logger: logged.Logger()})
	block, release := enginetest.NewBlockingHook(t)
	var enteredCount atomic.Int32
	for range handlerCount {
		completions := assert.Must(e.NewCQ(1))(t)
		assert.OK(t, completions.Subscribe(assert.Must(e.Spawn(newCompletionHandler(func(c *hw.Completion) {
			enteredCount.Inc()
			block(c)
		})))(t)))
		q := assert.Must(e.NewQP(engine.QPConfig{SendCQ: completions}))(t)
		assert.Must(q.PostRecv(make([]hw.RecvWR, 1)))(t)
		assert.OK(t, q.Close())
	}
	const limit = poller.MaxBlocked + 8
	assert.WaitUntil(t, "the limit", func() bool { return enteredCount.Load() >= limit && logged.HasLine("too many handlers") })
	assert.Equal(t, "blocked handlers", enteredCount.Load(), limit)
	release()
	assert.WaitUntil(t, "the other handlers", func() bool { return enteredCount.Load() == handlerCount })
}

func TestCloseInsideAHandlerReturns(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		hwtest.CheckLeaks(t)
		a, b := enginetest.NewConnectedPair(t, engine.Config{})
		result := make(chan error, 1)
		a.Subscribe(kind, func(*hw.Completion) {
			err := a.Engine.Close(context.Background())
			a.MR.Bytes()[0] = 1 // The memory stays mapped until the handler returns.
			result <- err
		})
		assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 1)))(t)
		assert.OK(t, assert.Receive(t, "Close", result))
	})
	t.Run("Started", func(t *testing.T) {
		e, result := enginetest.Open(t, engine.Config{}), make(chan error, 1)
		go e.Spawn(func(ctx actor.Context) { //nolint:errcheck // The result shows that the actor started.
			if _, ok := ctx.Message().(*actor.Started); ok {
				result <- e.Close(context.Background())
			}
		})
		assert.OK(t, assert.Receive(t, "Close", result))
	})
}

func TestCloseInsideAlarmCallbackReturns(t *testing.T) {
	hwtest.CheckLeaks(t)
	e, result := enginetest.Open(t, engine.Config{}), make(chan error, 1)
	assert.Must(e.NewAlarm(func() { result <- e.Close(context.WithoutCancel(t.Context())) }))(t).Set(time.Now())
	assert.OK(t, assert.Receive(t, "Close", result))
}
