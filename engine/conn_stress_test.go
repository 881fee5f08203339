package engine_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// A server's loop exits on Accept's first error, so no request may cause one.
func TestMalformedRequestsDoNotFailAccept(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		info := assert.Must(assert.Must(s.server.Port(1))(t).Info())(t)
		path := hw.Endpoint{LinkLayer: info.LinkLayer}.PathTo(hw.Endpoint{LID: info.LID, GID: info.GIDs[0]})
		to := mad.Address{Path: path, QPN: hw.GSIQPN, QKey: hw.GSIQKey}
		sender := assert.Must(s.client.NewAgent(1, mad.Filter{Class: mad.ClassCM, ClassVersion: mad.CMVersion}))(t)

		var accepted atomic.Int64
		served := make(chan error, 1)
		go func() {
			for {
				c, err := s.listener.Accept(t.Context())
				if err != nil {
					served <- err
					return
				}
				accepted.Inc()
				_ = c.Confirmed(t.Context()) // The client's manager rejects a REP that it did not ask for.
				_ = c.Close()
			}
		}()

		random := rand.NewChaCha8([32]byte{})
		for i := range 200 {
			m, req := mad.NewCM(1, new(mad.REQ)), new(mad.REQ)
			_, _ = random.Read(m.Data())
			m.Read(req)
			if i%4 != 0 { // The others are rejected before Accept.
				req.Type, req.MTU = hw.RC, 1024
			}
			req.SetAddrs(netip.MustParseAddrPort("127.0.0.1:1"), netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), s.listener.Addr().Port()))
			assert.OK(t, sender.Send(mad.NewCM(1, req), to))
		}
		assert.OK(t, assert.Must(s.client.Dial(assert.Context(t), s.address))(t).Close())
		if accepted.Load() < 2 {
			t.Error("no malformed request reached Accept")
		}
		assert.OK(t, s.listener.Close())
		assert.Error(t, assert.Receive(t, "Accept to return", served), hw.ErrClosed, "")
	})
}

// Every call returns, every connection ends, and nothing leaks, in any order of closing.
func TestCloseRacingWithDialAndAccept(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		for round := range 24 {
			s := newService(t, enginetest.Open(t, engine.Config{Device: client, Spin: -1}), enginetest.Open(t, engine.Config{Device: server, Spin: -1}))
			ctx, cancel := context.WithCancel(t.Context())
			var (
				goroutines   sync.WaitGroup
				attemptCount atomic.Int64
			)
			connectRepeatedly := func(connect func() (*engine.Conn, error)) {
				for i := 0; ; i++ {
					c, err := connect()
					switch {
					case err != nil && (errors.Is(err, hw.ErrClosed) || ctx.Err() != nil):
						return
					case err == nil && i%2 == 0:
						goroutines.Go(func() { _ = c.Close() })
						_ = c.Close()
					case err == nil:
						goroutines.Go(func() { <-c.Done() })
					}
					attemptCount.Inc()
				}
			}
			for range 3 {
				goroutines.Go(func() {
					connectRepeatedly(func() (*engine.Conn, error) {
						ctx, cancel := context.WithTimeout(ctx, rand.N(5*time.Millisecond))
						defer cancel()
						return s.client.DialWith(ctx, s.address, engine.ConnConfig{KeepAlive: 2 * time.Millisecond})
					})
				})
				goroutines.Go(func() { connectRepeatedly(func() (*engine.Conn, error) { return s.listener.Accept(ctx) }) })
			}
			assert.WaitUntil(t, "some attempts", func() bool { return attemptCount.Load() > int64(2*round) })

			closers := []func(){
				cancel,
				func() { _ = s.listener.Close() },
				func() { enginetest.Close(t, s.client) },
				func() { enginetest.Close(t, s.server) },
			}
			for i := range closers {
				goroutines.Go(closers[(i+round)%len(closers)])
			}
			done := make(chan struct{})
			go func() {
				defer close(done)
				goroutines.Wait()
			}()
			assert.Receive(t, "every call to return", done)
			assert.Equal(t, "remaining handshakes", s.client.HandshakeCount()+s.server.HandshakeCount(), 0)
		}
	})
}
