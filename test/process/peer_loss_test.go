package process

import (
	"syscall"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestBusyConnectionSurvivesAPauseShorterThanKeepAlive(t *testing.T) {
	t.Parallel()
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		t.Parallel()
		s := startStore(t, clientDevice, serverDevice)
		conn := s.dial(t, blocking.Config{})
		s.server.stop()
		time.AfterFunc(6*time.Second, func() { _ = s.server.cmd.Process.Signal(syscall.SIGCONT) }) // The echo shows a failure.
		expectEcho(t, conn, "across the pause")
	})
}

func TestSilentPeerFailsRequestAfterConfiguredRetries(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		s := startStore(t, clientDevice, serverDevice)
		conn := s.dial(t, blocking.Config{ACKTimeout: 400 * time.Millisecond, Retries: 1})
		s.server.stop()
		err := conn.Send(assert.Context(t), []byte("unanswered"))
		assert.Error(t, err, hw.RetryExceeded, "QP 0x")
		assert.Error(t, err, hw.ErrTimeout, conn.RemoteAddr().String())
	})
}

// KeepAlive is longer than the test's timeout, so only the host's report can end a call.
func TestKilledOrRestartedPeerIsReportedAsLost(t *testing.T) {
	for name, restart := range map[string]bool{"killed": false, "restarted": true} {
		t.Run(name, func(t *testing.T) {
			enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
				ctx, s := assert.Context(t), startStore(t, clientDevice, serverDevice)
				conn := s.dial(t, blocking.Config{KeepAlive: time.Hour})
				engineConn := assert.Must(s.DialWith(ctx, s.formatAddress(actorPort), engine.ConnConfig{KeepAlive: time.Hour}))(t)
				assert.OK(t, engineConn.SendCQ.Subscribe(enginetest.NewRecorder(t, s.Engine, enginetest.RunToCompletion, nil).PID))
				if s.server.killAndWait(); restart {
					s.startServer(t)
				}
				assert.Error(t, conn.Send(ctx, []byte("unanswered")), hw.ErrPeerLost, "QP 0x")
				assert.Must(engineConn.PostSend([]hw.SendWR{{Op: hw.OpWrite}}))(t)
				assert.Receive(t, "the end of the actor-level connection", engineConn.Done())
				assert.Error(t, engineConn.Err(), hw.ErrPeerLost, "QP 0x")
			})
		})
	}
}
