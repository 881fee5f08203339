package engine_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// expectDeadline checks that call fails soon after its context's deadline. The tolerance
// allows for a loaded machine, and is below every protocol timeout that call could wait for.
func expectDeadline(t *testing.T, name string, call func(context.Context) error) {
	t.Helper()
	const timeout, tolerance = 20 * time.Millisecond, time.Second
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	start := time.Now()
	assert.Error(t, call(ctx), context.DeadlineExceeded, "")
	if elapsed := time.Since(start); elapsed > timeout+tolerance {
		t.Errorf("%s returned after %v, expected about %v", name, elapsed, timeout)
	}
}

func TestCallsHonorDeadlineWithSilentPeer(t *testing.T) {
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		request, _ := s.startDial(noTimeouts)
		network.setRule(dropAll)
		passive := assert.Must(request.Accept(noTimeouts))(t)
		expectDeadline(t, "Confirmed", passive.Confirmed)
		expectDeadline(t, "Dial", func(ctx context.Context) error { return assert.Err(s.client.Dial(ctx, s.address)) })
		expectDeadline(t, "Accept", func(ctx context.Context) error { return assert.Err(s.listener.Accept(ctx)) })
	})
}

func TestDialHonorsDeadlineDuringNameLookup(t *testing.T) {
	// The name server is an in-memory connection that never reads or responds.
	previous, testContext := net.DefaultResolver, t.Context()
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		context.AfterFunc(testContext, func() { _ = server.Close() })
		return client, nil
	}}
	t.Cleanup(func() { net.DefaultResolver = previous })

	const address = "server.invalid:7471"
	e := enginetest.Open(t, engine.Config{})
	expectDeadline(t, "Dial", func(ctx context.Context) error { return assert.Err(e.Dial(ctx, address)) })
	assert.Error(t, assert.Err(e.DialWith(assert.Context(t), address, engine.ConnConfig{Timeout: 20 * time.Millisecond})), hw.ErrTimeout, "name lookup")
}

func TestCanceledAcceptConsumesNoRequest(t *testing.T) {
	forEachLossyService(t, func(t *testing.T, s *service, _ *lossyNetwork) {
		dialed := enginetest.DialAsync(t, s.client, s.address, engine.ConnConfig{})
		assert.WaitUntil(t, "the request to arrive", func() bool { return s.server.HandshakeCount() == 1 })
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		for range 20 {
			assert.Error(t, assert.Err(s.listener.Accept(ctx)), context.Canceled, "")
		}
		assert.Must(s.listener.Accept(assert.Context(t)))(t)
		assert.OK(t, assert.Receive(t, "Dial to return", dialed).Err)
	})
}

func TestCloseHonorsDeadlineDuringDrain(t *testing.T) {
	fabric := enginetest.NewShmDeviceName()
	s := newService(t, enginetest.Open(t, engine.Config{Device: fabric}), enginetest.Open(t, engine.Config{Device: fabric}))
	_, passive := s.connect(engine.ConnConfig{Drain: func(ctx context.Context) error {
		<-ctx.Done()
		return nil
	}}, engine.ConnConfig{})
	expectDeadline(t, "Close", s.client.Close)
	expectTermination(t, passive, hw.ErrDisconnected)
}

func TestCloseDuringPrepareDoesNotCallDrain(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		_, err := s.client.DialWith(assert.Context(t), s.address, engine.ConnConfig{
			Prepare: func(*engine.Conn) error { return s.client.Close(assert.Context(t)) },
			Drain: func(context.Context) error {
				t.Error("Drain was called before the connection was established")
				return nil
			},
		})
		assert.Error(t, err, hw.ErrClosed, "")
	})
}
