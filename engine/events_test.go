package engine_test

import (
	"errors"
	"testing"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// A mockDevice device adds two behaviors that the shm link lacks: port state changes and
// checksum verification.
type mockDevice struct {
	hw.Device
	events chan hw.Event
	isDown atomic.Bool
}

func openMockDevice(t *testing.T) (*engine.Engine, *mockDevice) {
	t.Helper()
	device := &mockDevice{events: make(chan hw.Event, 8)}
	device.Device = assert.Must(engine.OpenDevice(engine.Config{Device: enginetest.NewShmDeviceName()}))(t)
	e := assert.Must(engine.OpenOn(device, engine.Config{}))(t)
	t.Cleanup(func() { enginetest.Close(t, e) })
	return e, device
}

func (d *mockDevice) NextEvent() hw.Event {
	select {
	case event := <-d.events:
		return event
	default:
		return d.Device.NextEvent()
	}
}

// Notify keeps the pollers awake, so that an injected event needs no wake-up.
func (d *mockDevice) Notify() <-chan struct{} {
	ready := make(chan struct{})
	close(ready)
	return ready
}

func (d *mockDevice) Port(num int) (hw.PortInfo, error) {
	info, err := d.Device.Port(num)
	if d.isDown.Load() {
		info.State = hw.PortDown
	}
	return info, err
}

func (d *mockDevice) NewCQ(depth int) (hw.CQ, error) {
	queue, err := d.Device.NewCQ(depth)
	return verifyingCQ{queue}, err
}

func (d *mockDevice) NewPD() (hw.PD, error) {
	pd, err := d.Device.NewPD()
	return mockPD{pd}, err
}

// A mockPD unwraps the CQs that it passes to the real device.
type mockPD struct{ hw.PD }

func (p mockPD) NewQP(cfg hw.QPConfig) (hw.QP, error) {
	cfg.SendCQ, cfg.RecvCQ = cfg.SendCQ.(verifyingCQ).CQ, cfg.RecvCQ.(verifyingCQ).CQ
	return p.PD.NewQP(cfg)
}

// A verifyingCQ uses a message's immediate data as its checksum flags.
type verifyingCQ struct{ hw.CQ }

func (v verifyingCQ) Poll(dst []hw.Completion) (int, error) {
	n, err := v.CQ.Poll(dst)
	for i := range dst[:n] {
		dst[i].Flags |= hw.CompletionFlags(dst[i].Imm)
	}
	return n, err
}

func TestCompletionsCarryGRHAndCsumOK(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		e, _ := openMockDevice(t)
		a, b := enginetest.NewQPFixture(t, e, engine.QPConfig{Type: hw.UD}), enginetest.NewQPFixture(t, e, engine.QPConfig{Type: hw.UD})
		received := b.Subscribe(kind, nil)
		for _, test := range []struct {
			verified    hw.CompletionFlags
			grh, csumOK bool
		}{
			{0, false, false},
			{0, true, false},
			{hw.IPCsumOK, false, false},
			{hw.IPCsumOK | hw.L4CsumOK, false, true},
			{hw.IPCsumOK | hw.L4CsumOK, true, true},
		} {
			path := a.QP.Endpoint().PathTo(b.QP.Endpoint())
			path.Global = test.grh
			wrs := a.MakeSendWRs(hw.OpSendImm, hw.Remote{}, 1)
			wrs[0].Imm = uint32(test.verified)
			wrs[0].Dest = &hw.Dest{AH: assert.Must(e.NewAH(1, path))(t), QPN: b.QP.Num(), QKey: hw.DefaultQKey}
			b.PostRecvs(1)
			assert.Must(a.QP.PostSend(wrs))(t)

			c := received.NextCompletion()
			assert.Equal(t, "GRH, CsumOK, source and length",
				[]any{c.GRH(), c.CsumOK(), c.SrcQPN, int(c.Len)}, []any{test.grh, test.csumOK, a.QP.Num(), hw.GRHSize + 8})
		}
	})
}

func TestPortEvents(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		e, device := openMockDevice(t)
		p := assert.Must(e.Port(1))(t)
		first, second := enginetest.NewRecorder(t, e, kind, nil), enginetest.NewRecorder(t, e, kind, nil)
		expect := func(in *enginetest.Recorder, kind hw.EventKind, state hw.PortState) {
			t.Helper()
			event := enginetest.NextMessage[*port.Event](in)
			assert.Equal(t, "event", []any{event.Port == p, event.Kind, event.Info.State}, []any{true, kind, state})
			assert.Equal(t, "Info", assert.Must(p.Info())(t), event.Info)
		}

		p.Subscribe(first.PID)
		expect(first, hw.EventPortActive, hw.PortActive)
		device.isDown.Store(true)
		device.events <- hw.Event{Kind: hw.EventPortDown, Num: 1}
		expect(first, hw.EventPortDown, hw.PortDown)
		p.Subscribe(second.PID)
		expect(second, hw.EventPortDown, hw.PortDown)

		device.events <- hw.Event{Kind: hw.EventPortChanged, Num: 1}
		expect(first, hw.EventPortChanged, hw.PortDown)
		expect(second, hw.EventPortChanged, hw.PortDown)

		p.Unsubscribe(first.PID)
		device.isDown.Store(false)
		device.events <- hw.Event{Kind: hw.EventQPFatal, Num: 1} // These two name objects that do not exist.
		device.events <- hw.Event{Kind: hw.EventSRQLimit, Num: 1}
		device.events <- hw.Event{Kind: hw.EventPortActive, Num: 1}
		expect(second, hw.EventPortActive, hw.PortActive)
		e.System().Root.Send(first.PID, "nothing came before")
		enginetest.NextMessage[string](first)
	})
}

func TestQPEvents(t *testing.T) {
	for expected, trigger := range map[hw.EventKind]func(t *testing.T, peer, local *enginetest.QPFixture){
		hw.EventQPAccessError: func(t *testing.T, peer, local *enginetest.QPFixture) {
			assert.Must(peer.QP.PostSend(peer.MakeSendWRs(hw.OpWrite, local.MR.Remote().Add(1<<20), 1)))(t)
		},
		hw.EventQPRequestError: func(t *testing.T, peer, local *enginetest.QPFixture) {
			assert.Must(peer.QP.PostSend(peer.MakeSendWRs(hw.OpFetchAdd, local.MR.Remote().Add(1), 1)))(t)
		},
		hw.EventQPDrained: func(t *testing.T, _, local *enginetest.QPFixture) {
			assert.OK(t, local.QP.Modify(hw.StateSQD, hw.QPAttr{}))
		},
		hw.EventQPFatal: func(t *testing.T, peer, _ *enginetest.QPFixture) { enginetest.Close(t, peer.Engine) },
	} {
		t.Run(expected.String(), func(t *testing.T) {
			enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
				cfg := engine.Config{Device: enginetest.NewShmDeviceName()}
				peer, e := enginetest.NewQPFixture(t, enginetest.Open(t, cfg), engine.QPConfig{}), enginetest.Open(t, cfg)
				events := enginetest.NewRecorder(t, e, kind, nil)
				local := peer.ConnectPeer(e, engine.QPConfig{Events: events.PID})
				trigger(t, peer, local)
				event := enginetest.NextMessage[*qp.Event](events)
				assert.Equal(t, "event", []any{event.QP.Num(), event.Kind}, []any{local.QP.Num(), expected})
			})
		})
	}
}

func TestSRQEvents(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	events := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	shared := assert.Must(e.NewSRQ(hw.SRQConfig{Depth: 4}, events.PID))(t)
	a := enginetest.NewQPFixture(t, e, engine.QPConfig{})
	b := a.ConnectPeer(e, engine.QPConfig{SRQ: shared, Events: events.PID})
	received := b.SubscribeRecorder()
	assert.Must(shared.PostRecv(b.MakeRecvWRs(1, 2, 3)))(t)
	assert.OK(t, shared.Arm(2))

	a.PostSends(1, 2)
	received.ExpectCompletions(hw.Success, 1, 2)
	assert.Equal(t, "the event names the SRQ", enginetest.NextMessage[*engine.SRQLimit](events).SRQ == shared, true)
	assert.OK(t, b.QP.Flush())
	assert.Equal(t, "event", enginetest.NextMessage[*qp.Event](events).Kind, hw.EventQPLastWQE)

	assert.Error(t, shared.Close(), hw.ErrBusy, "SRQ")
	assert.OK(t, errors.Join(b.QP.Close(), shared.Close()))
}

// NewSRQ gives every SRQ the same number, as a device may once the previous SRQ is destroyed.
func (p mockPD) NewSRQ(hw.SRQConfig) (hw.SRQ, error) { return mockSRQ{}, nil }

type mockSRQ struct{ hw.SRQ }

func (mockSRQ) Num() uint32  { return 7 }
func (mockSRQ) Close() error { return nil }

func TestSecondCloseOfSRQKeepsEventsOfReusedNumber(t *testing.T) {
	e, device := openMockDevice(t)
	events := enginetest.NewRecorder(t, e, enginetest.RunToCompletion, nil)
	closed := assert.Must(e.NewSRQ(hw.SRQConfig{}, nil))(t)
	assert.OK(t, closed.Close())
	current := assert.Must(e.NewSRQ(hw.SRQConfig{}, events.PID))(t)
	assert.OK(t, closed.Close())
	device.events <- hw.Event{Kind: hw.EventSRQLimit, Num: current.Num()}
	assert.Equal(t, "the event names the open SRQ", enginetest.NextMessage[*engine.SRQLimit](events).SRQ == current, true)
}
