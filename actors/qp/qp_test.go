package qp_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func TestMessagesGetResults(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		e := enginetest.Open(t, engine.Config{})
		s := enginetest.NewQPFixture(t, e, engine.QPConfig{})
		requester, completions := enginetest.NewRecorder(t, e, kind, nil), s.SubscribeRecorder()
		expectResult := func(request any, n int, expected error) {
			t.Helper()
			e.System().Root.RequestWithCustomSender(s.QP.PID(), request, requester.PID)
			r := enginetest.NextMessage[*qp.Result](requester)
			if r.QP != s.QP || r.Request != request || r.N != n || !errors.Is(r.Err, expected) {
				t.Fatalf("%T: result is %+v, expected N %d and error %v", request, r, n, expected)
			}
		}
		writes := s.MakeSendWRs(hw.OpWrite, s.MR.Remote().Add(8), 3, 4, 5)
		writes[2].Flags = 0x80

		expectResult(&qp.PostRecv{WRs: s.MakeRecvWRs(1, 2)}, 2, nil)
		expectResult(&qp.PostSend{WRs: writes}, 0, hw.ErrState)
		expectResult(&qp.Connect{}, 0, hw.ErrInvalid)
		expectResult(&qp.Connect{Remote: s.QP.Endpoint()}, 0, nil)
		expectResult(&qp.PostSend{WRs: writes}, 2, hw.ErrInvalid)
		completions.ExpectCompletions(hw.Success, 3, 4)
		expectResult(&qp.Flush{}, 0, nil)
		completions.ExpectCompletions(hw.Flushed, 1, 2)
		expectResult(&qp.Close{}, 0, nil)
		assert.OK(t, s.CQ.Close())

		assert.WaitUntil(t, "a closed QP to respond with a dead letter", func() bool {
			response, err := e.System().Root.RequestFuture(s.QP.PID(), &qp.PostRecv{}, assert.Timeout).Result()
			if r, ok := response.(*qp.Result); ok { // The actor has yet to stop.
				assert.Error(t, r.Err, hw.ErrClosed, "QP")
				return false
			}
			assert.Error(t, err, actor.ErrDeadLetter, "")
			return true
		})
	})
}

func TestWithoutASenderOnlyFailuresAreReported(t *testing.T) {
	var logged assert.Log
	e := enginetest.Open(t, engine.Config{Logger: logged.Logger()})
	events := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	s := enginetest.NewQPFixture(t, e, engine.QPConfig{Events: events.PID})
	for _, message := range []any{&qp.PostRecv{WRs: s.MakeRecvWRs(1)}, "unknown", &qp.PostSend{WRs: make([]hw.SendWR, 1)}} {
		e.System().Root.Send(s.QP.PID(), message)
	}
	assert.Error(t, enginetest.NextMessage[*qp.Result](events).Err, hw.ErrState, "connect it first")
	events.ExpectNoMore()
	assert.Equal(t, "the failure was logged", logged.HasLine("QP rejected a message", "connect it first"), true)
}

func TestResultsStayOrderedDuringConcurrentCalls(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	s := enginetest.NewQPFixture(t, e, engine.QPConfig{})
	requester := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	requests := make([]qp.PostRecv, 2000)
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		for range 5 * len(requests) {
			if _, _, err := s.QP.Query(); err != nil {
				t.Error(err)
			}
		}
	})
	for i := range requests {
		e.System().Root.RequestWithCustomSender(s.QP.PID(), &requests[i], requester.PID)
	}
	for i := range requests {
		if enginetest.NextMessage[*qp.Result](requester).Request != &requests[i] {
			t.Fatalf("result %d is out of order", i)
		}
	}
}

// These handlers run on the goroutine that delivers the QP's Result or Terminated.
func TestHandlersMayCallBack(t *testing.T) {
	for name, test := range map[string]struct {
		message  any
		expected error
	}{
		"result":   {&qp.PostRecv{}, nil},
		"closing":  {&qp.Close{}, hw.ErrClosed},
		"stopping": {&actor.PoisonPill{}, hw.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			s := enginetest.NewQPFixture(t, enginetest.Open(t, engine.Config{}), engine.QPConfig{})
			s.PostRecvs(1)
			called := make(chan error, 2)
			pid := enginetest.RunToCompletion.Spawn(t, s.Engine, func(ctx actor.Context) {
				switch ctx.Message().(type) {
				case *actor.Started:
					ctx.Watch(s.QP.PID())
				case *qp.Result, *actor.Terminated:
					called <- s.QP.Flush()
				}
			})
			go s.Engine.System().Root.RequestWithCustomSender(s.QP.PID(), test.message, pid)
			if err := assert.Receive(t, "the handler's call", called); !errors.Is(err, test.expected) {
				t.Fatalf("error is %v, expected %v", err, test.expected)
			}
			s.SubscribeRecorder().ExpectCompletions(hw.Flushed, 1)
		})
	}
}

// A connection records its error in the Closing hook, for the handler of a flushed completion to read.
func TestClosingHookPrecedesFlushAndClosedHookFollows(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	device := assert.Must(engine.OpenDevice(engine.Config{Device: enginetest.NewShmDeviceName()}))(t)
	defer func() { assert.OK(t, device.Close()) }()
	completions := assert.Must(device.NewCQ(1))(t)
	queue := assert.Must(assert.Must(device.NewPD())(t).NewQP(hw.QPConfig{SendCQ: completions}))(t)

	var completionCounts []int
	poll := func() {
		completionCounts = append(completionCounts, assert.Must(completions.Poll(make([]hw.Completion, 1)))(t))
	}
	q := assert.Must(engineapi.SpawnQP(e.System(), queue, assert.Must(hw.NewEndpoint(device, queue, 1, 0))(t), nil, engineapi.QPHooks{Closing: poll, Closed: poll, Stopped: func() {}}))(t).(*qp.QP)
	assert.Must(q.PostRecv(make([]hw.RecvWR, 1)))(t)
	assert.OK(t, q.Close())
	assert.Equal(t, "completions at each call", completionCounts, []int{0, 1})
}
