package engine_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestDialAndAccept(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		requestData, acceptData := bytes.Repeat([]byte("?"), hw.MaxRequestData), bytes.Repeat([]byte("!"), hw.MaxAcceptData)
		request, dialed := s.startDial(engine.ConnConfig{PrivateData: requestData, ResponderResources: 9, InitiatorDepth: 3, MTU: 1024})
		assert.Equal(t, "the request's offer", request.Offer, hw.Offer{PrivateData: requestData, ResponderResources: 9, InitiatorDepth: 3})
		passive := assert.Must(request.Accept(engine.ConnConfig{PrivateData: acceptData, InitiatorDepth: 5}))(t)
		active := assert.Must(dialed())(t)
		assert.Equal(t, "the accept's offer", active.Peer(), hw.Offer{PrivateData: acceptData, ResponderResources: 3, InitiatorDepth: 5})

		assert.Equal(t, "the client's address", passive.RemoteAddr(), active.LocalAddr())
		assert.Equal(t, "the server's address", passive.LocalAddr(), active.RemoteAddr())
		assert.Equal(t, "the service port", passive.LocalAddr().Port(), s.listener.Addr().Port())
		for c, expected := range map[*engine.Conn][3]int{active: {1024, 5, 3}, passive: {1024, 3, 5}} {
			state, attr, err := c.Query()
			assert.OK(t, err)
			assert.Equal(t, "state", state, hw.StateRTS)
			assert.Equal(t, "MTU and depths", [3]int{int(attr.MTU), attr.ResponderResources, attr.InitiatorDepth}, expected)
		}
		s.exchangeMessages(active, passive)
		assert.Error(t, assert.Err(request.Accept(engine.ConnConfig{})), hw.ErrInvalid, "answered already")
		assert.OK(t, errors.Join(active.Err(), passive.Err()))
	})
}

func TestDialWithinOneEngine(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, device, _ string) {
		e := enginetest.Open(t, engine.Config{Device: device})
		s := newService(t, e, e)
		s.exchangeMessages(s.connect(engine.ConnConfig{}, engine.ConnConfig{}))
	})
}

func TestClientsShareServerAddressOnDifferentUDPPorts(t *testing.T) {
	device := enginetest.NewUDPDeviceName()
	server := enginetest.Open(t, engine.Config{Device: device})
	for range 2 {
		s := newService(t, enginetest.Open(t, engine.Config{Device: device + ":0"}), server)
		s.exchangeMessages(s.connect(engine.ConnConfig{}, engine.ConnConfig{}))
	}
}

func TestOneListenerServesEveryPort(t *testing.T) {
	fabric, udp := enginetest.NewShmDeviceName(), enginetest.NewUDPDeviceName()
	server := enginetest.Open(t, engine.Config{Device: fabric + "," + udp})
	listener := assert.Must(server.Listen(":7471"))(t)
	for device, port := range map[string]int{
		fabric: 1, enginetest.NewUDPDeviceName(): 2,
		enginetest.NewUDPDeviceName() + "," + fabric:                        1, // A shm fabric is preferred,
		enginetest.NewShmDeviceName() + "," + enginetest.NewUDPDeviceName(): 2, // if it has the service.
	} {
		s := &service{t, enginetest.Open(t, engine.Config{Device: device}), server, listener, udp[len("udp:"):] + ":7471"}
		active, passive := s.connect(engine.ConnConfig{}, engine.ConnConfig{})
		assert.Equal(t, "the server's port for "+device, passive.Endpoint().Port, port)
		s.exchangeMessages(active, passive)
	}
}

func TestPrepareRunsInInitStateAndItsErrorRejectsPeer(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		request, dialed := s.startDial(engine.ConnConfig{})
		prepareErr := errors.New("no buffers")
		_, err := request.Accept(engine.ConnConfig{Prepare: func(c *engine.Conn) error {
			state, _, err := c.Query()
			assert.OK(t, err)
			assert.Equal(t, "state", state, hw.StateInit)
			enginetest.NewConnFixture(t, s.server, c).PostRecvs(1)
			return prepareErr
		}})
		assert.Error(t, err, prepareErr, "accept")
		assert.Error(t, assert.Err(dialed()), hw.ErrRefused, "")
	})
}

func TestConnectionsUseTheGivenDomainCQAndSRQ(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		domain := assert.Must(s.server.NewDomain())(t)
		srq := assert.Must(domain.NewSRQ(hw.SRQConfig{}, nil))(t)
		memory := assert.Must(domain.Alloc(64, hw.LocalWrite))(t)
		shared := assert.Must(s.server.NewCQ(0))(t)
		for i, cfg := range []engine.ConnConfig{{Domain: domain, SRQ: srq}, {Domain: domain, SRQ: srq, SendCQ: shared}} {
			active, passive := s.connect(engine.ConnConfig{}, cfg)
			inbox := enginetest.NewRecorder(t, s.server, enginetest.RunToCompletion, nil)
			assert.OK(t, passive.RecvCQ.Subscribe(inbox.PID))
			assert.Must(srq.PostRecv([]hw.RecvWR{{ID: uint64(i), SGL: []hw.SGE{memory.SGE(0, 64)}}}))(t)
			enginetest.NewConnFixture(t, s.client, active).PostSends(7)
			inbox.ExpectCompletions(hw.Success, uint64(i))
			assert.OK(t, passive.Close())
			if cfg.SendCQ == nil {
				assert.Receive(t, "the connection's own CQ to close", passive.SendCQ.Done())
			}
		}
		assert.Must(s.server.NewQP(engine.QPConfig{SendCQ: shared}))(t) // The shared CQ is still open.
	})
}

func TestPeerCloseSendsDisconnected(t *testing.T) {
	for _, closer := range []string{"active", "passive", "engine"} {
		t.Run(closer, func(t *testing.T) {
			forEachService(t, func(t *testing.T, s *service) {
				events := [2]*enginetest.Recorder{
					enginetest.NewRecorder(t, s.client, enginetest.RunToCompletion, nil),
					enginetest.NewRecorder(t, s.server, enginetest.Ordinary, nil),
				}
				first, second := s.connect(engine.ConnConfig{Events: events[0].PID}, engine.ConnConfig{Events: events[1].PID})
				other := s.server
				if closer == "passive" {
					first, second, other = second, first, s.client
					slices.Reverse(events[:])
				}
				side := enginetest.NewConnFixture(t, other, second)
				completions := side.SubscribeRecorder()
				side.PostRecvs(1, 2)

				if closer == "engine" {
					enginetest.Close(t, s.client)
				}
				assert.OK(t, first.Close())
				message, ok := assert.Receive(t, "a message", events[1].Messages).(*engine.Disconnected)
				for !ok { // On shm, closing the engine's session may fail the QP too.
					message, ok = assert.Receive(t, "a message", events[1].Messages).(*engine.Disconnected)
				}
				assert.Equal(t, "the message is about the connection", message.Conn == second, true)
				assert.Error(t, message.Err, hw.ErrDisconnected, "")
				completions.ExpectCompletions(hw.Flushed, 1, 2)
				expectTermination(t, second, hw.ErrDisconnected)
				expectTermination(t, first, hw.ErrClosed)
				events[0].ExpectNoMore()
			})
		})
	}
}

func TestDisconnectedHandlerCanRedial(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		redialed := make(chan error, 1)
		events := assert.Must(s.client.Spawn(func(ctx actor.Context) {
			if m, ok := ctx.Message().(*engine.Disconnected); ok {
				redialed <- errors.Join(m.Conn.Close(), assert.Err(s.client.Dial(t.Context(), s.address)))
			}
		}))(t)
		_, passive := s.connect(engine.ConnConfig{Events: events}, engine.ConnConfig{})
		assert.OK(t, passive.Close())
		assert.Must(s.listener.Accept(assert.Context(t)))(t)
		assert.OK(t, assert.Receive(t, "the second Dial", redialed))
	})
}

func TestQPFailureTerminatesConnection(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		active, passive := s.connect(engine.ConnConfig{}, engine.ConnConfig{})
		side := enginetest.NewConnFixture(t, s.client, active)
		completions := side.SubscribeRecorder()
		assert.Must(active.PostSend(side.MakeSendWRs(hw.OpWrite, hw.Remote{Addr: 4096, RKey: 1}, 1)))(t)
		completions.ExpectCompletions(hw.RemoteAccessError, 1)
		expectTermination(t, passive, engine.ErrQPFailed)
		expectTermination(t, active, engine.ErrQPFailed)
		assert.Error(t, active.Err(), hw.RemoteAccessError, "write of 8 bytes at 0x1000, rkey 0x1")
		assert.Error(t, passive.Err(), engine.ErrQPFailed, "no region has that key")
	})
}

func TestDialErrorsAreDistinct(t *testing.T) {
	expectOnly := func(t *testing.T, err, expected error) {
		t.Helper()
		for _, kind := range []error{hw.ErrNoListener, hw.ErrRefused, hw.ErrTimeout, hw.ErrUnreachable, hw.ErrClosed, context.Canceled, context.DeadlineExceeded} {
			assert.Equal(t, fmt.Sprintf("%q is %q", err, kind), errors.Is(err, kind), errors.Is(expected, kind))
		}
	}
	forEachService(t, func(t *testing.T, s *service) {
		expectOnly(t, assert.Err(s.client.Dial(assert.Context(t), enginetest.FormatAddress(t, s.server, 9))), hw.ErrNoListener)

		request, dialed := s.startDial(engine.ConnConfig{})
		assert.OK(t, request.Reject([]byte("not today")))
		_, err := dialed()
		expectOnly(t, err, hw.ErrRefused)
		rejection, _ := errors.AsType[*hw.RejectError](err)
		assert.Equal(t, "the reason", rejection.PrivateData, padWithZeros("not today", hw.MaxRejectData))

		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer cancel()
			_, _ = s.listener.Next(ctx)
		}()
		expectOnly(t, assert.Err(s.client.Dial(ctx, s.address)), context.Canceled)
		ctx, cancel = context.WithTimeout(t.Context(), 30*time.Millisecond)
		defer cancel()
		expectOnly(t, assert.Err(s.client.Dial(ctx, s.address)), context.DeadlineExceeded)

		s = newService(t, s.client, s.server)
		_, dialed = s.startDial(engine.ConnConfig{})
		enginetest.Close(t, s.client)
		expectOnly(t, assert.Err(dialed()), hw.ErrClosed)
	})
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		network.setRule(dropAll)
		expectOnly(t, assert.Err(s.client.DialWith(assert.Context(t), s.address, engine.ConnConfig{Timeout: 50 * time.Millisecond})), hw.ErrTimeout)
	})
}

func TestInvalidConnectionArgumentsAreRejected(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	_, address := enginetest.Listen(t, e)
	for _, c := range []struct {
		address  string
		cfg      engine.ConnConfig
		expected error
		cause    string
	}{
		{"localhost", engine.ConnConfig{}, hw.ErrInvalid, "HOST:PORT"},
		{"::1:7471", engine.ConnConfig{}, hw.ErrInvalid, "[IPV6]:PORT"},
		{"localhost:65536", engine.ConnConfig{}, hw.ErrInvalid, "65535"},
		{address, engine.ConnConfig{PrivateData: make([]byte, 57)}, hw.ErrLimit, "57 bytes, expected at most 56"},
		{address, engine.ConnConfig{InitiatorDepth: 129}, hw.ErrLimit, "InitiatorDepth"},
		{address, engine.ConnConfig{MTU: 1500}, hw.ErrInvalid, "MTU"},
		{address, engine.ConnConfig{Timeout: 10}, hw.ErrInvalid, "Timeout"},
		{address, engine.ConnConfig{SendDepth: -1}, hw.ErrInvalid, "SendDepth"},
		{address, engine.ConnConfig{Domain: enginetest.Open(t, engine.Config{}).Domain}, hw.ErrInvalid, "another engine"},
	} {
		assert.Error(t, assert.Err(e.DialWith(assert.Context(t), c.address, c.cfg)), c.expected, c.cause)
	}
	listener, _ := enginetest.Listen(t, e)
	assert.Error(t, assert.Err(listener.AcceptWith(assert.Context(t), engine.ConnConfig{MTU: 1500})), hw.ErrInvalid, "MTU")
	assert.Error(t, assert.Err(e.ListenWith(":0", engine.ListenConfig{Backlog: -1})), hw.ErrInvalid, "Backlog")
	enginetest.Close(t, e)
	assert.Error(t, assert.Err(e.Listen(":0")), hw.ErrClosed, "")
	assert.Error(t, assert.Err(e.Dial(assert.Context(t), address)), hw.ErrClosed, "")
}
