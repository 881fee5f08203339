package engine_test

import (
	"log/slog"
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func TestZeroConfigOpensFirstDevice(t *testing.T) {
	e := assert.Must(engine.Open(engine.Config{}))(t)
	defer enginetest.Close(t, e)
	assert.Equal(t, "device", e.Info().Name, engine.Devices()[0])
}

func TestEngineUsesApplicationActorSystem(t *testing.T) {
	var logged assert.Log
	system := actor.NewActorSystem(actor.WithLoggerFactory(func(*actor.ActorSystem) *slog.Logger { return logged.Logger() }))
	defer system.Shutdown()
	countActors := func() int {
		n := 0
		for _, bucket := range system.ProcessRegistry.LocalPIDs.LocalPIDs {
			n += bucket.Count()
		}
		return n
	}
	before := countActors()

	a, b := enginetest.NewConnectedPair(t, engine.Config{System: system})
	inbox := b.Subscribe(enginetest.Ordinary, nil)
	assert.Must(b.Engine.Port(1))(t).Subscribe(inbox.PID)
	enginetest.NextMessage[*port.Event](inbox)
	a.SubscribeRecorder()
	b.PostRecvs(1)
	system.Root.Send(a.QP.PID(), &qp.PostSend{WRs: a.MakeSendWRs(hw.OpSend, hw.Remote{}, 1)})
	inbox.ExpectCompletions(hw.Success, 1)

	enginetest.Close(t, b.Engine)
	enginetest.Close(t, a.Engine)
	assert.WaitUntil(t, "all but the application's own actor to stop", func() bool { return countActors() == before+1 })
	assert.Equal(t, "the system is stopped", system.IsStopped(), false)
	system.Root.Send(inbox.PID, "still here")
	enginetest.NextMessage[string](inbox)

	assert.OK(t, system.Root.StopFuture(inbox.PID).Wait())
	assert.Equal(t, "dead letters were logged", logged.HasLine("DeadLetter"), false)
}

func TestProtectionDomainsIsolateMemory(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	tenant := assert.Must(b.Engine.NewDomain())(t)
	private := assert.Must(tenant.Register(make([]byte, 8), hw.FullAccess))(t)
	sent := a.SubscribeRecorder()
	copy(a.MR.Bytes(), "intruder")
	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, private.Remote(), 1)))(t)
	sent.ExpectCompletions(hw.RemoteAccessError, 1)
	assert.Equal(t, "the tenant's memory", private.Bytes(), make([]byte, 8))

	assert.Error(t, tenant.Close(), hw.ErrBusy, "PD")
	assert.OK(t, private.Close())
	assert.OK(t, tenant.Close())
}
