package engine_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"
	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestCloseLeaksNoResources(t *testing.T) {
	hwtest.CheckLeaks(t)
	goroutines := goleak.IgnoreCurrent()
	a, b := enginetest.NewConnectedPair(t, engine.Config{Pollers: 3})
	sent, received := a.SubscribeRecorder(), b.Subscribe(enginetest.Ordinary, nil)
	assert.Must(b.Engine.NewSRQ(hw.SRQConfig{}, nil))(t)
	assert.Must(assert.Must(b.Engine.NewDomain())(t).Alloc(1, 0))(t)
	b.PostRecvs(1, 2)
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWriteImm, b.MR.Remote(), 1)))(t)
	sent.ExpectCompletions(hw.Success, 1)
	assert.OK(t, a.Engine.System().Root.StopFuture(sent.PID).Wait())
	a.Engine.System().Root.Send(sent.PID, "a dead letter")

	enginetest.Close(t, b.Engine)
	enginetest.Close(t, a.Engine)
	received.ExpectCompletions(hw.Success, 1)
	received.ExpectCompletions(hw.Flushed, 2)
	goleak.VerifyNone(t, goroutines)
}

func TestCloseRacingWithPosts(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		hwtest.CheckLeaks(t)
		for round := range 10 {
			closeDuringPosts(t, kind, engine.Config{Pollers: 1 + round%2}, 50*round)
		}
	})
}

// closeDuringPosts closes an engine after closeAfterCount completions, while three goroutines
// post to one QP. A request's ID is its goroutine's index + posterCount × its sequence number.
func closeDuringPosts(t *testing.T, kind enginetest.ActorKind, cfg engine.Config, closeAfterCount int) {
	t.Helper()
	const posterCount = 3
	var (
		accepted, completed [posterCount]uint64
		total               atomic.Int64
		isFlushing          bool
		posting             sync.WaitGroup
	)
	a, b := enginetest.NewConnectedPair(t, cfg)
	assert.OK(t, a.CQ.Subscribe(kind.Spawn(t, a.Engine, newCompletionHandler(func(c *hw.Completion) {
		poster, count := c.ID%posterCount, c.ID/posterCount
		if isFlushing = isFlushing || c.Status != hw.Success; count != completed[poster] || isFlushing && c.Status != hw.Flushed {
			t.Errorf("poster %d: request %d completed with %q, expected request %d", poster, count, c.Status, completed[poster])
		}
		completed[poster]++
		total.Inc()
	}))))
	for poster := range uint64(posterCount) {
		wrs := a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), poster)
		posting.Go(func() {
			for {
				switch _, err := a.QP.PostSend(wrs); {
				case err == nil:
					accepted[poster]++
					wrs[0].ID += posterCount
				case errors.Is(err, hw.ErrQueueFull):
					runtime.Gosched()
				case errors.Is(err, hw.ErrClosed):
					return
				default:
					t.Error(err)
					return
				}
			}
		})
	}

	assert.WaitUntil(t, "completions", func() bool { return total.Load() >= int64(closeAfterCount) })
	enginetest.Close(t, a.Engine)
	posting.Wait()
	enginetest.Close(t, b.Engine)
	assert.Equal(t, "completed requests, by poster", completed, accepted)
}

// newCompletionHandler returns an actor that calls handle for each completion.
func newCompletionHandler(handle func(*hw.Completion)) actor.ReceiveFunc {
	return func(ctx actor.Context) {
		if batch, ok := ctx.Message().(*cq.Batch); ok {
			for c := batch.Next(); c != nil; c = batch.Next() {
				handle(c)
			}
		}
	}
}

func TestCloseRacingWithCreation(t *testing.T) {
	hwtest.CheckLeaks(t)
	for round := range int64(20) {
		e := enginetest.Open(t, engine.Config{})
		var createdCount atomic.Int64
		failure := make(chan error)
		go func() {
			for {
				c, err := e.NewCQ(1)
				if err == nil {
					err = cmp.Or(assert.Err(e.NewQP(engine.QPConfig{SendCQ: c})), assert.Err(e.Alloc(1, 0)))
				}
				if createdCount.Inc(); err != nil {
					failure <- err
					return
				}
			}
		}()
		assert.WaitUntil(t, "objects", func() bool { return createdCount.Load() >= round })
		enginetest.Close(t, e)
		assert.Error(t, assert.Receive(t, "a failure", failure), hw.ErrClosed, "closed")
	}
}

func TestCloseHonorsDeadlineWhileHandlerBlocks(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		hwtest.CheckLeaks(t)
		a, b := enginetest.NewConnectedPair(t, engine.Config{})
		block, release := enginetest.NewBlockingHook(t)
		received := b.Subscribe(kind, block)
		copy(a.MR.Bytes(), "survives")
		b.PostRecvs(1, 2, 3)
		a.PostSends(1)
		received.ExpectCompletions(hw.Success, 1)

		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		assert.Error(t, b.Engine.Close(ctx), context.DeadlineExceeded, "waiting for handlers")
		assert.Equal(t, "the memory that the handler may use", string(b.MR.Bytes()[64:72]), "survives")

		release()
		enginetest.Close(t, b.Engine)
		received.ExpectCompletions(hw.Flushed, 2, 3)
		for range 20 {
			assert.OK(t, b.Engine.Close(ctx)) // Once it is closed, the deadline is ignored.
		}
	})
}

func TestCloseStopsActorsThatPanicWhileStopping(t *testing.T) {
	var logged assert.Log
	e := enginetest.Open(t, engine.Config{Logger: logged.Logger()})
	var messageTypes []string
	assert.Must(e.Spawn(func(ctx actor.Context) {
		if messageTypes = append(messageTypes, fmt.Sprintf("%T", ctx.Message())); len(messageTypes) > 1 {
			panic("not now")
		}
	}))(t)
	enginetest.Close(t, e)
	assert.Equal(t, "messages", messageTypes, []string{"*actor.Started", "*actor.Stopping", "*actor.Stopped"})
	assert.Equal(t, "the panic was logged", logged.HasLine("while stopping", "not now"), true)
}
