package process

import (
	"context"
	"io"
	"net"
	"net/rpc"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/engine/netconn"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// writeToStoppedPeer writes length bytes to a stream whose reader is stopped.
func writeToStoppedPeer(t *testing.T, s *storeClient, length int) (net.Conn, *rpc.Call) {
	t.Helper()
	reading := s.server.client.Go("Node.ReadStream", None{}, new(int64), nil)
	var conn net.Conn
	assert.WaitUntil(t, "the listener", func() bool {
		conn, _ = netconn.Dial(assert.Context(t), s.Engine, s.formatAddress(streamPort))
		return conn != nil
	})
	s.server.stop()
	assert.Must(conn.Write(make([]byte, length)))(t)
	return conn, reading
}

func TestCloseLingersUntilAStoppedPeerResumes(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		const length = 200 << 10
		s := startStore(t, clientDevice, serverDevice)
		conn, reading := writeToStoppedPeer(t, s, length)
		assert.OK(t, conn.Close())
		closed := make(chan error)
		go func() { closed <- s.Close(assert.Context(t)) }()
		s.server.resume()
		assert.OK(t, assert.Receive(t, "the engine's Close", closed))
		assert.OK(t, assert.Receive(t, "the EOF", reading.Done).Error)
		assert.Equal(t, "bytes read", *reading.Reply.(*int64), length)
	})
}

func TestDomainClosesAfterItsLingeringConnection(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		s := startStore(t, clientDevice, serverDevice)
		domain := assert.Must(s.NewDomain())(t)
		conn := s.dial(t, blocking.Config{Domain: domain})
		s.server.stop()
		assert.OK(t, conn.Close())
		s.server.resume()
		assert.OK(t, domain.Close())
	})
}

func TestEngineCloseAbortsLingeringAtItsDeadline(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		s := &storeClient{Engine: assert.Must(engine.Open(engine.Config{Device: clientDevice}))(t), device: serverDevice}
		s.startServer(t)
		_, reading := writeToStoppedPeer(t, s, 1000)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		assert.Error(t, s.Close(ctx), context.DeadlineExceeded, "waiting for peers")
		assert.Error(t, s.Close(assert.Context(t)), context.DeadlineExceeded, "the last 1000 bytes")
		s.server.resume()
		if result := assert.Receive(t, "the end of the stream", reading.Done); result.Error == nil {
			assert.Equal(t, "bytes before an EOF", *reading.Reply.(*int64), 1000)
		}
	})
}

func TestKilledPeerIsNoEOFAndCloseReportsLostBytes(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		s := startStore(t, clientDevice, serverDevice)
		conn, _ := writeToStoppedPeer(t, s, 4)
		s.server.killAndWait()
		assert.Error(t, assert.Err(io.ReadAll(conn)), hw.ErrPeerLost, "")
		assert.Error(t, conn.Close(), hw.RetryExceeded, "the last 4 bytes")
	})
}

func TestEngineCloseLogsBytesLostByAFailedConnection(t *testing.T) {
	var log assert.Log
	device := enginetest.NewShmDeviceName()
	s := &storeClient{Engine: enginetest.Open(t, engine.Config{Device: device, Logger: log.Logger()}), device: device}
	s.startServer(t)
	conn, _ := writeToStoppedPeer(t, s, 4)
	s.server.killAndWait()
	assert.Error(t, assert.Err(io.ReadAll(conn)), hw.ErrPeerLost, "")
	enginetest.Close(t, s.Engine)
	assert.Equal(t, "the loss is logged", log.HasLine("lost data", "the last 4 bytes"), true)
}

func TestCallAbortedByEngineCloseReportsUnknownOutcome(t *testing.T) {
	const opcodeOffset, opFetchAdd = 14 + 20 + 8, 0x14 // in an IPv4 frame
	var isPosted atomic.Bool
	capture := func(_ hw.LinkLayer, frame []byte) {
		if frame[opcodeOffset] == opFetchAdd {
			isPosted.Store(true)
		}
	}
	s := &storeClient{Engine: enginetest.Open(t, engine.Config{Device: enginetest.NewUDPDeviceName(), Capture: capture}), device: enginetest.NewUDPDeviceName()}
	s.startServer(t)
	ctx, conn, result := assert.Context(t), s.dial(t, blocking.Config{}), make(chan error, 1)
	s.server.stop()
	go func() { result <- assert.Err(conn.FetchAdd(ctx, s.Allocated.Remote, 1)) }()
	assert.WaitUntil(t, "the request on the wire", isPosted.Load)

	canceledCtx, cancel := context.WithCancel(ctx)
	cancel()
	assert.Error(t, s.Close(canceledCtx), context.Canceled, "")
	err := assert.Receive(t, "the call", result)
	assert.Error(t, err, hw.ErrClosed, "")
	assert.Error(t, err, blocking.ErrOutcomeUnknown, "")
}
