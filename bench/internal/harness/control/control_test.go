package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

type testMessage struct {
	Text  string
	Delay time.Duration
}

var (
	errSentinel = errors.New("sentinel")
	protocol    = &Protocol[testMessage]{
		Command: "dpeng test", VersionKey: "test", Version: 2, MaxMessageSize: 256,
		HelloTimeout: 5 * time.Second, IdleTimeout: 8 * time.Second, Sentinels: []error{errSentinel, io.ErrShortWrite},
	}
)

func TestDecodeRejectsInvalidLines(t *testing.T) {
	for line, expected := range map[string]string{
		"GET / HTTP/1.1":                   `not dpeng test: it sent "GET / HTTP/1.1"`,
		`{}`:                               "not dpeng test",
		`{"other":2,"message":{}}`:         "not dpeng test",
		`{"test":"2","message":{}}`:        "not dpeng test",
		`{"test":1,"message":7}`:           "version 1, expected 2",
		`{"test":2,"message":7}`:           "malformed",
		`{"test":2,"message":{}`:           "malformed",
		`{"test":2}`:                       `expected a "message" or "error" key`,
		`{"test":2,"error":{"text":"\n"}}`: "the peer failed:  ",
	} {
		assert.Contains(t, fmt.Sprint(assert.Err(protocol.Decode([]byte(line)))), expected)
	}
}

func TestHeartbeatsKeepIdleConnectionOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := net.Pipe()
		client, server := protocol.Open(a), protocol.Open(b)
		defer client.Close()
		defer server.Close()
		time.Sleep(10 * protocol.IdleTimeout)
		client.Send(testMessage{"invalid UTF-8: \xff", time.Second})
		assert.Equal(t, "message", assert.Must(server.Receive(t.Context(), time.Second))(t), testMessage{"invalid UTF-8: \ufffd", time.Second})
	})
}

func TestConnectionFailsAfterIdleTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := net.Pipe()
		c, start := protocol.Open(a), time.Now()
		defer c.Close()
		assert.Contains(t, fmt.Sprint(assert.Err(c.Receive(t.Context(), time.Hour))), "no heartbeat from the peer for 8s")
		assert.Equal(t, "elapsed time", time.Since(start), protocol.IdleTimeout)
	})
}

func TestAcceptSendsHelloTimeoutToClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := net.Pipe()
		client := protocol.Open(a)
		defer client.Close()
		_, _, err := protocol.Accept(t.Context(), b)
		assert.Contains(t, fmt.Sprint(err), "no message from the peer within 5s")
		assert.Equal(t, "client's error", fmt.Sprint(assert.Err(client.Receive(t.Context(), time.Second))), "the peer failed: "+err.Error())
	})
}

func TestRemoteErrorMatchesOnlyItsSentinels(t *testing.T) {
	_, err := protocol.Decode(protocol.encodeError(fmt.Errorf("wrapped: %w", errSentinel)))
	assert.Error(t, err, errSentinel, "the peer failed: wrapped: sentinel")
	assert.Equal(t, "matches another sentinel", errors.Is(err, io.ErrShortWrite), false)
}

func TestOversizedLineTerminatesConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := net.Pipe()
		c := protocol.Open(a)
		defer c.Close()
		assert.Must(io.WriteString(b, strings.Repeat("x", protocol.MaxMessageSize)))(t)
		assert.Contains(t, fmt.Sprint(assert.Err(c.Receive(t.Context(), time.Second))), "more than 256 bytes")
	})
}

func TestDialWithRetryStopsAtTimeoutOrCancellation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		noAddress := func() string { return "" }
		assert.Contains(t, fmt.Sprint(assert.Err(protocol.DialWithRetry(t.Context(), time.Minute, noAddress))), "not been reached in 1m0s")
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		assert.Equal(t, "error", assert.Err(protocol.DialWithRetry(ctx, time.Minute, noAddress)), context.Canceled)
	})
}

// A pipeListener accepts in-memory connections until it is closed.
type pipeListener struct {
	net.Listener
	closed context.Context
	cancel context.CancelFunc
}

func (l pipeListener) Accept() (net.Conn, error) {
	conn, _ := net.Pipe()
	return conn, l.closed.Err()
}

func (l pipeListener) Close() error {
	l.cancel()
	return nil
}

func TestServeLimitsConcurrentHandlers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 3
		var listener pipeListener
		listener.closed, listener.cancel = context.WithCancel(t.Context())
		ctx, cancel := context.WithCancel(t.Context())
		started, result := make(chan struct{}, 2*limit), make(chan error)
		go func() {
			result <- Serve(ctx, listener, limit, slog.Default(), func(net.Conn) {
				started <- struct{}{}
				<-listener.closed.Done()
			})
		}()
		synctest.Wait()
		assert.Equal(t, "handler count", len(started), limit)
		cancel()
		assert.OK(t, <-result)
	})
}
