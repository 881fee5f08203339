package ping

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// startServer returns the address of a server that runs until the test finishes.
func startServer(t *testing.T, e *engine.Engine) string {
	t.Helper()
	listener, address := enginetest.Listen(t, e)
	served := make(chan error, 1)
	go func() { served <- Serve(t.Context(), e, listener, ServerOptions{}) }()
	t.Cleanup(func() { assert.OK(t, assert.Receive(t, "Serve to return", served)) })
	return address
}

func TestPingVerifiesEachSizeAndStopsOnCancel(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		address := startServer(t, enginetest.Open(t, engine.Config{Device: server}))
		e := enginetest.Open(t, engine.Config{Device: client})
		for _, size := range []int{1, DefaultSize, 4097, MaxSize} {
			calls := 0
			r := assert.Must(Run(t.Context(), e, address, Options{Count: 3, Size: size}, func(Result, time.Duration) { calls++ }))(t)
			assert.Equal(t, "calls, pings and size", []int{calls, r.Pings, r.Size}, []int{3, 3, size})
			assert.Equal(t, fmt.Sprint("min <= mean <= max: ", r), 0 < r.Min && r.Min <= r.Mean && r.Mean <= r.Max, true)
		}
		assert.Error(t, assert.Err(Run(t.Context(), e, address, Options{Size: MaxSize + 1}, nil)), hw.ErrLimit, "bytes")

		ctx, cancel := context.WithCancel(t.Context())
		r, err := Run(ctx, e, address, Options{Interval: time.Hour}, func(Result, time.Duration) { cancel() })
		assert.Error(t, err, context.Canceled, "")
		assert.Equal(t, "pings", r.Pings, 1)
	})
}

// pingFaultyServer runs a client against a server implemented by serve, and returns
// the client's error.
func pingFaultyServer(t *testing.T, opts Options, serve func(*session)) error {
	t.Helper()
	e := enginetest.Open(t, engine.Config{})
	listener, address := enginetest.Listen(t, e)
	outcome := make(chan error, 1)
	go func() { outcome <- assert.Err(Run(t.Context(), e, address, opts, nil)) }()
	s := newSession(e)
	assert.OK(t, s.ensureBuffer(DefaultSize, hw.LocalWrite))
	assert.Must(listener.AcceptWith(t.Context(), s.connConfig()))(t)
	serve(s)
	return assert.Receive(t, "Run to return", outcome)
}

func TestClientReportsServerProtocolViolations(t *testing.T) {
	ctx := t.Context()
	assert.Error(t, pingFaultyServer(t, Options{}, func(s *session) {
		for range 2 {
			assert.Must(s.receive(ctx))(t)
			_ = s.send(ctx, bufferDescriptor{}) // The client may disconnect before it acknowledges.
		}
	}), ErrCorrupt, "ping 1")
	assert.Error(t, pingFaultyServer(t, Options{Timeout: 500 * time.Millisecond}, func(*session) {}), hw.ErrTimeout, "is it a ping server?")
	assert.Error(t, pingFaultyServer(t, Options{Size: 100}, func(s *session) {
		assert.Must(s.receive(ctx))(t)
		assert.OK(t, s.close())
	}), hw.ErrDisconnected, "-S 100")
	err := pingFaultyServer(t, Options{}, func(s *session) { _ = s.postAndWait(ctx, hw.OpSend, s.data.SGE(0, 3), hw.Remote{}) })
	assert.Equal(t, fmt.Sprint(err, " names the protocol"), strings.Contains(fmt.Sprint(err), "does not implement rping's protocol"), true)
}

func TestServerDisconnectsClientWithInvalidDescriptor(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	address := startServer(t, e)
	for _, o := range []bufferDescriptor{{Size: 0}, {Size: 1<<32 - 1}, {Size: 8}} {
		s := newSession(e)
		assert.Must(s.dial(t.Context(), address, Options{Size: 8}))(t)
		_ = s.send(t.Context(), o) // The server may disconnect before it acknowledges.
		assert.Receive(t, "the disconnect", s.conn.Done())
		assert.OK(t, s.close())
	}
	assert.Must(Run(t.Context(), e, address, Options{Count: 1}, nil))(t)
}

func TestServerRejectsClientsAboveLimit(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	address := startServer(t, e)
	for range maxClients {
		assert.Must(e.Dial(t.Context(), address))(t)
	}
	assert.Error(t, assert.Err(Run(t.Context(), e, address, Options{}, nil)), hw.ErrRefused, "")
}
