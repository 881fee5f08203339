package netconn_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"
	"golang.org/x/sync/errgroup"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/netconn"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// An enginePair is two engines on one link, and a listener on the server.
type enginePair struct {
	client, server *engine.Engine
	listener       net.Listener
	address        string
}

func newEnginePair(t *testing.T, client, server *engine.Engine) enginePair {
	t.Helper()
	l := assert.Must(netconn.Listen(server, ":0"))(t)
	return enginePair{client, server, l, enginetest.FormatAddress(t, server, l.Addr().(netconn.Addr).Port())}
}

func forEachLink(t *testing.T, test func(*testing.T, enginePair)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		test(t, newEnginePair(t, enginetest.Open(t, engine.Config{Device: client}), enginetest.Open(t, engine.Config{Device: server})))
	})
	t.Run("eth", func(t *testing.T) {
		open := func(end netlab.Interface) (e *engine.Engine) {
			end.Do(func() { e = enginetest.Open(t, engine.Config{Device: "eth:" + end.Name}) })
			return e
		}
		a, b := netlab.NewHostPair(t, 1500)
		test(t, newEnginePair(t, open(a), open(b)))
	})
}

func (l enginePair) connect(cfg netconn.Config) (a, b net.Conn, err error) {
	var accept errgroup.Group
	accept.Go(func() (err error) {
		b, err = l.listener.Accept()
		return err
	})
	if a, err = cfg.Dial(context.Background(), l.client, l.address); err != nil {
		err = errors.Join(err, l.listener.Close())
	}
	err = errors.Join(err, accept.Wait())
	return a, b, err
}

const window = 4096

// connectSmallWindow returns both ends of a connection with a small window, and with
// deadlines so that no call can hang.
func (l enginePair) connectSmallWindow(t *testing.T) (a, b *netconn.Conn) {
	t.Helper()
	dialed, accepted, err := l.connect(netconn.Config{Window: window})
	assert.OK(t, err)
	deadline := time.Now().Add(assert.Timeout)
	assert.OK(t, errors.Join(dialed.SetDeadline(deadline), accepted.SetDeadline(deadline)))
	return dialed.(*netconn.Conn), accepted.(*netconn.Conn)
}

func (l enginePair) testConformance(t *testing.T) {
	nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
		a, b, err = l.connect(netconn.Config{})
		return a, b, func() { assert.OK(t, errors.Join(a.Close(), b.Close())) }, err
	})
}

func TestConformance(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) { l.testConformance(t) })
}

func TestConformanceOnOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	e := enginetest.Open(t, engine.Config{})
	newEnginePair(t, e, e).testConformance(t)
}

func randomBytes(n int) []byte {
	p := make([]byte, n)
	_, _ = rand.Read(p)
	return p
}

func TestHTTP(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) {
		server := &httptest.Server{Listener: l.listener, EnableHTTP2: true, Config: &http.Server{
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				fmt.Fprint(w, r.Proto, string(body))
			}),
		}}
		server.StartTLS()
		defer server.Close()
		server.TLS.NextProtos = append(server.TLS.NextProtos, "http/1.1")
		for _, proto := range []string{"HTTP/1.1", "HTTP/2.0"} {
			tls := server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
			tls.NextProtos = nil
			client := http.Client{Timeout: assert.Timeout, Transport: &http.Transport{
				TLSClientConfig: tls, ForceAttemptHTTP2: proto == "HTTP/2.0",
				DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
					return netconn.Dial(ctx, l.client, l.address)
				},
			}}
			var requests errgroup.Group
			requests.SetLimit(4)
			for i := range 20 {
				requests.Go(func() error {
					body := randomBytes(1 << i)
					response, err := client.Post("https://example.com/", "", bytes.NewReader(body))
					if err != nil {
						return err
					}
					actual, err := io.ReadAll(response.Body)
					if string(actual) != proto+string(body) {
						err = errors.Join(err, fmt.Errorf("sent %d bytes over %s, but received %.8q", len(body), proto, actual))
					}
					return errors.Join(err, response.Body.Close())
				})
			}
			assert.OK(t, requests.Wait())
			client.CloseIdleConnections()
		}
	})
}

func TestHalfClose(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) {
		a, b := l.connectSmallWindow(t)
		assert.Equal(t, "the client's port", b.RemoteAddr().(netconn.Addr).Port(), a.LocalAddr().(netconn.Addr).Port())
		assert.Must(io.WriteString(b, "request"))(t) // The passive end may send first.
		assert.OK(t, b.CloseWrite())
		assert.Error(t, assert.Err(b.Write([]byte{0})), syscall.EPIPE, "write rdma")
		assert.Equal(t, "request", string(assert.Must(io.ReadAll(a))(t)), "request")

		response := randomBytes(50 * window)
		var write errgroup.Group
		write.Go(func() error { return errors.Join(assert.Err(a.Write(response)), a.Close()) })
		assert.Equal(t, "the response matches", bytes.Equal(assert.Must(io.ReadAll(b))(t), response), true)
		assert.OK(t, errors.Join(write.Wait(), b.Close()))
	})
}

func TestUnreadWindowIsReadableAfterSenderCloses(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) {
		a, b := l.connectSmallWindow(t)
		data := randomBytes(window)
		for i := range data {
			assert.Must(a.Write(data[i : i+1]))(t)
		}
		assert.OK(t, a.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		n, err := a.Write(data)
		assert.Error(t, err, os.ErrDeadlineExceeded, "")
		assert.Equal(t, "bytes past the window", n, 0)

		assert.OK(t, a.Close())
		assert.Error(t, assert.Err(a.Read(data)), net.ErrClosed, "")
		assert.Error(t, a.SetDeadline(time.Time{}), net.ErrClosed, "")
		enginetest.Close(t, l.client)
		assert.Equal(t, "bytes", assert.Must(io.ReadAll(b))(t), data)
		assert.Equal(t, "RNR NAKs", assert.Must(l.server.Counters(1))(t).RNRNAKs, 0)
	})
}

func TestEngineCloseDeliversWrittenBytesAndEOF(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) {
		a, b := l.connectSmallWindow(t)
		data := randomBytes(window)
		assert.Must(b.Write(data))(t)
		enginetest.Close(t, l.server)
		assert.Equal(t, "bytes before the EOF", assert.Must(io.ReadAll(a))(t), data)
		assert.Error(t, assert.Err(b.Write([]byte{0})), net.ErrClosed, "")
		assert.Error(t, assert.Err(l.listener.Accept()), net.ErrClosed, "accept")
		assert.OK(t, errors.Join(a.Close(), b.Close()))
	})
}

func TestReadAndWriteDoNotAllocate(t *testing.T) {
	forEachLink(t, func(t *testing.T, l enginePair) {
		a, b := l.connectSmallWindow(t)
		p := make([]byte, 1000)
		var err error
		// Allocations are counted process-wide, so the runs must outnumber those of the
		// control path.
		assert.Equal(t, "allocations", testing.AllocsPerRun(1000, func() {
			err = errors.Join(err, b.SetDeadline(time.Now().Add(assert.Timeout)), assert.Err(a.Write(p)), assert.Err(io.ReadFull(b, p)))
		}), 0)
		assert.OK(t, err)
	})
}
