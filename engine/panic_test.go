package engine_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// catchPanic returns the value that call panics with, or nil.
func catchPanic(call func()) (reason any) {
	defer func() { reason = recover() }()
	call()
	return nil
}

func TestPanicInPrepareClosesConnectionAndPropagates(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		var conn *engine.Conn
		cfg := engine.ConnConfig{Prepare: func(c *engine.Conn) error {
			conn = c
			panic("bug in Prepare")
		}}
		expectClosed := func(e *engine.Engine, connect func()) {
			assert.Equal[any](t, "panic value", catchPanic(connect), "bug in Prepare")
			expectTermination(t, conn, hw.ErrClosed)
			assert.Receive(t, "the connection's CQ to close", conn.SendCQ.Done())
			stats := e.Stats()
			assert.Equal(t, "QPs and connections", []int{stats.QPs, stats.Conns}, []int{0, 0})
		}
		expectClosed(s.client, func() { _, _ = s.client.DialWith(assert.Context(t), s.address, cfg) })
		request, waitForDial := s.startDial(engine.ConnConfig{})
		expectClosed(s.server, func() { _, _ = request.Accept(cfg) })
		assert.Error(t, assert.Err(waitForDial()), hw.ErrRefused, "")
		s.exchangeMessages(s.connect(engine.ConnConfig{}, engine.ConnConfig{}))
	})
}

func TestPanicInDrainIsReturnedByClose(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		hwtest.CheckLeaks(t)
		var logged assert.Log
		client := assert.Must(engine.Open(engine.Config{Device: clientDevice, Logger: logged.Logger()}))(t)
		s := newService(t, client, enginetest.Open(t, engine.Config{Device: serverDevice}))
		_, passive := s.connect(engine.ConnConfig{Drain: func(context.Context) error { panic("bug in Drain") }}, engine.ConnConfig{})
		otherErr := errors.New("the other connection's error")
		s.connect(engine.ConnConfig{Drain: func(context.Context) error { return otherErr }}, engine.ConnConfig{})

		assert.Error(t, client.Close(assert.Context(t)), otherErr, "Drain panicked: bug in Drain")
		assert.Equal(t, "the panic and its stack were logged", logged.HasLine("bug in Drain", "panic_test.go"), true)
		expectTermination(t, passive, hw.ErrDisconnected)
	})
}

// A panickingHandler is an slog handler that panics on every warning and error.
type panickingHandler struct {
	slog.Handler
	callCount *atomic.Int32
}

func (panickingHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn
}

func (h panickingHandler) Handle(context.Context, slog.Record) error {
	h.callCount.Inc()
	panic("bug in the slog handler")
}

func TestPanicInLogHandlerLeavesNoLockHeld(t *testing.T) {
	hwtest.CheckLeaks(t)
	handler := panickingHandler{slog.DiscardHandler, new(atomic.Int32)}
	a, b := enginetest.NewConnectedPair(t, engine.Config{Logger: slog.New(handler)})

	// The device logs under its lock when it has no descriptor for a session with a new LID.
	const unusedLID = 0x1234
	datagram := enginetest.NewQPFixture(t, a.Engine, engine.QPConfig{Type: hw.UD})
	wrs := datagram.MakeSendWRs(hw.OpSend, hw.Remote{}, 1)
	wrs[0].Dest = &hw.Dest{AH: assert.Must(a.Engine.NewAH(1, hw.Path{DLID: unusedLID}))(t), QPN: 2, QKey: hw.DefaultQKey}
	callCount := handler.callCount.Load()
	restoreLimit := assert.SetResourceLimit(t, 0, unix.RLIMIT_NOFILE, 0)
	assert.Must(datagram.QP.PostSend(wrs))(t)
	assert.WaitUntil(t, "the device to log", func() bool { return handler.callCount.Load() > callCount })
	restoreLimit()

	// The mailbox logs a subscriber's panic while it owns the subscriber and the CQ.
	sent := a.Subscribe(enginetest.RunToCompletion, func(*hw.Completion) { panic("bug in the subscriber") })
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 1, 2)))(t)
	sent.ExpectCompletions(hw.Success, 1, 2)
}

func TestCloseStopsActorThatPanicsOnChildTerminated(t *testing.T) {
	var logged assert.Log
	e := enginetest.Open(t, engine.Config{Logger: logged.Logger()})
	assert.Must(e.Spawn(func(ctx actor.Context) {
		switch ctx.Message().(type) {
		case *actor.Started:
			ctx.Spawn(actor.PropsFromFunc(func(actor.Context) {}))
		case *actor.Terminated:
			panic("unknown message")
		}
	}))(t)
	enginetest.Close(t, e)
	assert.Equal(t, "the panic was logged", logged.HasLine("while stopping", "unknown message"), true)
}
