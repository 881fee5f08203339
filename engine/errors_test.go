package engine_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/asynkron/protoactor-go/actor"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestOpenErrorsNameTheCause(t *testing.T) {
	for cause, test := range map[string]struct {
		cfg      engine.Config
		expected error
	}{
		`"mlx9_9"`:        {engine.Config{Device: "mlx9_9"}, hw.ErrNoDevice},
		"the fabric name": {engine.Config{Device: "shm:a/b"}, hw.ErrInvalid},
		"Pollers is -1":   {engine.Config{Pollers: -1}, hw.ErrInvalid},
		"Pollers is 9999": {engine.Config{Pollers: 9999}, hw.ErrInvalid},
		"Batch is -1":     {engine.Config{Batch: -1}, hw.ErrInvalid},
		"Batch is 99999":  {engine.Config{Batch: 99999}, hw.ErrInvalid},
	} {
		t.Run(cause, func(t *testing.T) {
			hwtest.CheckLeaks(t)
			assert.Error(t, assert.Err(engine.Open(test.cfg)), test.expected, cause)
			assert.Error(t, assert.Err(engine.OpenDevice(test.cfg)), test.expected, cause)
		})
	}
}

// Each rejected call names its cause, and leaves the connection working.
func TestRejectedCallsNameTheCause(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	e, received := a.Engine, b.SubscribeRecorder()
	post := func(wr hw.SendWR) error { return assert.Err(a.QP.PostSend([]hw.SendWR{wr})) }
	newQP := func(cfg engine.QPConfig) error { return assert.Err(e.NewQP(cfg)) }
	spare, closed := assert.Must(e.NewCQ(1))(t), assert.Must(e.NewCQ(1))(t)
	assert.OK(t, closed.Close())
	unconnected := enginetest.NewQPFixture(t, e, engine.QPConfig{SendCQ: a.CQ}).QP
	huge := assert.Must(unix.Mmap(-1, 0, e.Info().Limits.MaxMessageSize+1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))(t)
	defer func() { assert.OK(t, unix.Munmap(huge)) }()

	for _, test := range []struct {
		err, expected error
		cause         string
	}{
		{post(hw.SendWR{Flags: 0x40}), hw.ErrInvalid, "unknown send flags 0x40"},
		{post(hw.SendWR{Op: hw.OpRecv}), hw.ErrInvalid, "cannot post recv"},
		{post(hw.SendWR{SGL: []hw.SGE{{Buf: huge}}}), hw.ErrLimit, fmt.Sprintf("a message of %d bytes", len(huge))},
		{post(hw.SendWR{Flags: hw.Inline, SGL: []hw.SGE{a.MR.SGE(0, 65)}}), hw.ErrLimit, "65 inline bytes"},
		{assert.Err(unconnected.PostSend(make([]hw.SendWR, 1))), hw.ErrState, "connect it first"},
		{a.QP.Connect(b.QP.Endpoint()), hw.ErrState, "from RTS"},
		{newQP(engine.QPConfig{}), hw.ErrInvalid, "SendCQ is nil"},
		{newQP(engine.QPConfig{SendCQ: b.CQ}), hw.ErrInvalid, "another device"},
		{newQP(engine.QPConfig{SendCQ: closed}), hw.ErrClosed, "CQ"},
		{newQP(engine.QPConfig{SendCQ: spare, RecvCQ: closed}), hw.ErrClosed, "CQ"},
		{newQP(engine.QPConfig{SendCQ: spare, Port: 2}), hw.ErrInvalid, "port 2"},
		{newQP(engine.QPConfig{SendCQ: spare, GIDIndex: 5}), hw.ErrInvalid, "GID index 5"},
		{newQP(engine.QPConfig{SendCQ: spare, SendDepth: 1 << 20}), hw.ErrLimit, "SendDepth"},
		{assert.Err(e.NewCQ(-1)), hw.ErrInvalid, "depth is -1"},
		{assert.Err(e.NewSRQ(hw.SRQConfig{Depth: -1}, nil)), hw.ErrInvalid, "Depth is -1"},
		{assert.Err(e.Alloc(8, hw.RemoteWrite)), hw.ErrInvalid, "need LocalWrite"},
		{assert.Err(e.Port(2)), hw.ErrInvalid, "port 2"},
		{assert.Err(e.Spawn(nil)), hw.ErrInvalid, "nil"},
		{assert.Err(e.NewAlarm(nil)), hw.ErrInvalid, "callback is nil"},
		{a.CQ.Subscribe(nil), hw.ErrInvalid, "nil"},
		{a.CQ.Close(), hw.ErrBusy, "close its QPs first"},
		{e.Domain.Close(), hw.ErrInvalid, "default domain"},
	} {
		t.Run(test.cause, func(t *testing.T) { assert.Error(t, test.err, test.expected, test.cause) })
	}

	assert.OK(t, spare.Close()) // No failed NewQP still holds it.
	b.PostRecvs(1)
	a.PostSends(1)
	received.ExpectCompletions(hw.Success, 1)
}

func TestFullQueueAcceptsPrefixAndLosesNoRequest(t *testing.T) {
	for cause, size := range map[string]struct{ queue, cq int }{"the send queue": {4, 8}, "the CQ": {8, 4}} {
		t.Run(cause, func(t *testing.T) {
			e := enginetest.Open(t, engine.Config{})
			a := enginetest.NewQPFixture(t, e, engine.QPConfig{SendCQ: assert.Must(e.NewCQ(size.cq))(t), SendDepth: size.queue})
			b := a.ConnectPeer(e, engine.QPConfig{})
			wrs := a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 0, 1, 2, 3, 4, 5)
			n, err := a.QP.PostSend(wrs)
			assert.Error(t, err, hw.ErrQueueFull, cause)
			assert.Equal(t, "accepted", n, 4)

			sent := a.SubscribeRecorder()
			sent.ExpectCompletions(hw.Success, 0, 1, 2, 3)
			assert.Must(a.QP.PostSend(wrs[n:]))(t)
			sent.ExpectCompletions(hw.Success, 4, 5)
		})
	}
}

func TestFailedRequestNamesTheCause(t *testing.T) {
	for cause, test := range map[string]struct {
		corrupt  func(*hw.SendWR)
		expected hw.Status
	}{
		"lkey":      {func(wr *hw.SendWR) { wr.SGL[0].LKey++ }, hw.LocalProtectionError},
		"rkey":      {func(wr *hw.SendWR) { wr.Remote.RKey++ }, hw.RemoteAccessError},
		"too short": {func(wr *hw.SendWR) { wr.Op = hw.OpSend }, hw.RemoteInvalidRequest},
	} {
		t.Run(cause, func(t *testing.T) {
			a, b := enginetest.NewConnectedPair(t, engine.Config{})
			sent := a.SubscribeRecorder()
			assert.Must(b.QP.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{b.MR.SGE(64, 4)}}}))(t)
			wrs := a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 0, 1, 2)
			test.corrupt(&wrs[1])
			assert.Must(a.QP.PostSend(wrs))(t)

			sent.ExpectCompletions(hw.Success, 0)
			failed := sent.NextCompletion()
			assert.Error(t, failed.Err(), test.expected, cause)
			sent.ExpectCompletions(hw.Flushed, 2)
		})
	}
}

func TestClosedEngineRejectsEveryCall(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	e, pid := a.Engine, a.SubscribeRecorder().PID
	p, shared := assert.Must(e.Port(1))(t), assert.Must(e.NewSRQ(hw.SRQConfig{}, nil))(t)
	enginetest.Close(t, e)

	_, _, queryErr := a.QP.Query()
	for call, err := range map[string]error{
		"NewDomain":    assert.Err(e.NewDomain()),
		"NewCQ":        assert.Err(e.NewCQ(0)),
		"NewQP":        assert.Err(e.NewQP(engine.QPConfig{SendCQ: a.CQ})),
		"NewSRQ":       assert.Err(e.NewSRQ(hw.SRQConfig{}, nil)),
		"NewAH":        assert.Err(e.NewAH(1, hw.Path{DLID: 1})),
		"Alloc":        assert.Err(e.Alloc(1, 0)),
		"Register":     assert.Err(e.Register(make([]byte, 1), 0)),
		"Spawn":        assert.Err(e.Spawn(func(actor.Context) {})),
		"PostSend":     assert.Err(a.QP.PostSend(make([]hw.SendWR, 1))),
		"PostRecv":     assert.Err(a.QP.PostRecv(make([]hw.RecvWR, 1))),
		"Connect":      a.QP.Connect(b.QP.Endpoint()),
		"Query":        queryErr,
		"Flush":        a.QP.Flush(),
		"Subscribe":    a.CQ.Subscribe(pid),
		"Unsubscribe":  a.CQ.Unsubscribe(pid),
		"Deregister":   a.MR.Deregister(),
		"SRQ.PostRecv": assert.Err(shared.PostRecv(make([]hw.RecvWR, 1))),
		"Port.Info":    assert.Err(p.Info()),
	} {
		t.Run(call, func(t *testing.T) { assert.Error(t, err, hw.ErrClosed, "closed") })
	}
	assert.OK(t, errors.Join(a.QP.Close(), a.CQ.Close(), a.MR.Close(), shared.Close()))
}
