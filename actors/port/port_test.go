package port_test

import (
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// Events from the device are tested in package engine, which can mock a device.

func TestMain(m *testing.M) { enginetest.Main(m) }

func TestInfoIsACopy(t *testing.T) {
	p := assert.Must(enginetest.Open(t, engine.Config{}).Port(1))(t)
	info := assert.Must(p.Info())(t)
	gid, pkey := info.GIDs[0], info.PKeys[0]
	info.GIDs[0], info.PKeys[0] = hw.GID{}, 0

	info = assert.Must(p.Info())(t)
	assert.Equal(t, "number and tables", []any{p.Num(), info.GIDs[0], info.PKeys[0]}, []any{1, gid, pkey})
}

func TestSubscribeIsIdempotent(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	p, in := assert.Must(e.Port(1))(t), enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	for _, message := range []any{&port.Subscribe{}, &port.Unsubscribe{}, &port.Subscribe{PID: in.PID}, &port.Subscribe{PID: in.PID}} {
		e.System().Root.Send(p.PID(), message)
	}
	assert.Equal(t, "event", enginetest.NextMessage[*port.Event](in).Kind, hw.EventPortActive)
	in.ExpectNoMore()
}

func TestHandlersMayCallInfo(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	p := assert.Must(e.Port(1))(t)
	called := make(chan error, 2)
	pid := e.System().Root.Spawn(actor.PropsFromFunc(func(ctx actor.Context) {
		switch ctx.Message().(type) {
		case *actor.Started:
			ctx.Watch(p.PID())
		case *port.Event, *actor.Terminated:
			called <- assert.Err(p.Info())
		}
	}, engine.RunToCompletion()))
	defer e.System().Root.Stop(pid)

	go p.Subscribe(pid)
	assert.OK(t, assert.Receive(t, "Info on an event", called))
	enginetest.Close(t, e)
	assert.Error(t, assert.Receive(t, "Info on Terminated", called), hw.ErrClosed, "port 1")
}

func TestRegisterUpdatesTableAndSendsEvent(t *testing.T) {
	e := enginetest.Open(t, engine.Config{Device: "udp::0"})
	p, in := assert.Must(e.Port(1))(t), enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	p.Subscribe(in.PID)
	enginetest.NextMessage[*port.Event](in)
	expect := func(pkeys ...uint16) {
		t.Helper()
		assert.Equal(t, "table before the event", assert.Must(p.Info())(t).PKeys, pkeys)
		event := enginetest.NextMessage[*port.Event](in)
		assert.Equal(t, "event", []any{event.Kind, event.Info.PKeys}, []any{hw.EventPortChanged, pkeys})
	}
	const key hw.PKey = 0x8005
	assert.Equal(t, "index", assert.Must(p.Register(key))(t), 1)
	expect(0xffff, 0x8005)
	assert.OK(t, p.Unregister(key))
	expect(0xffff, 0)
	assert.Error(t, p.Unregister(key), hw.ErrInvalid, "not registered")
	enginetest.Close(t, e)
	assert.Error(t, assert.Err(p.Register(key)), hw.ErrClosed, "port 1")
}
