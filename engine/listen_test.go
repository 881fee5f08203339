package engine_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestServicePortAllowsOneListener(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		assert.Error(t, assert.Err(s.server.Listen(s.address)), hw.ErrAddrInUse, s.address)
		assert.OK(t, s.listener.Close())
		s.listener = assert.Must(s.server.Listen(s.address))(t)
		s.exchangeMessages(s.connect(engine.ConnConfig{}, engine.ConnConfig{}))
	})
}

func TestServicePortsAreUniquePerFabric(t *testing.T) {
	cfg := engine.Config{Device: enginetest.NewShmDeviceName()}
	first, second := enginetest.Open(t, cfg), enginetest.Open(t, cfg)
	assert.Must(first.Listen(":7471"))(t)
	assert.Error(t, assert.Err(second.Listen(":7471")), hw.ErrAddrInUse, "fabric")
	assert.Error(t, assert.Err(enginetest.Open(t, engine.Config{}).Dial(assert.Context(t), "localhost:7471")), hw.ErrNoListener, "")
	enginetest.Close(t, first)
	assert.Must(second.Listen(":7471"))(t)
}

func TestListenersOnTwoAddressesShareAPort(t *testing.T) {
	a, b := enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName()
	client, server := enginetest.Open(t, engine.Config{Device: enginetest.NewUDPDeviceName()}), enginetest.Open(t, engine.Config{Device: a + "," + b})
	for i, device := range []string{a, b} {
		address := device[len("udp:"):] + ":4420"
		assert.Error(t, assert.Err(client.Dial(assert.Context(t), address)), hw.ErrNoListener, "")
		s := &service{t, client, server, assert.Must(server.Listen(address))(t), address}
		_, passive := s.connect(engine.ConnConfig{}, engine.ConnConfig{})
		assert.Equal(t, "port", passive.Endpoint().Port, i+1)
	}
}

// A burst overflows the backlog, and the listener then closes with requests queued.
func TestBacklogIsBounded(t *testing.T) {
	const backlog, dialCount = 4, 50
	forEachService(t, func(t *testing.T, s *service) {
		active, passive := s.connect(engine.ConnConfig{}, engine.ConnConfig{})
		assert.OK(t, s.listener.Close())
		listener := assert.Must(s.server.ListenWith(s.address, engine.ListenConfig{Backlog: backlog}))(t)
		failures := make(chan error, dialCount)
		for range dialCount {
			go func() { failures <- assert.Err(s.client.Dial(t.Context(), s.address)) }()
		}
		for range dialCount - backlog {
			rejection, ok := errors.AsType[*hw.RejectError](assert.Receive(t, "a rejection", failures))
			assert.Equal(t, "rejected for lack of resources", ok && rejection.Reason == hw.RejectNoResources, true)
		}
		assert.OK(t, listener.Close())
		for range backlog {
			assert.Error(t, assert.Receive(t, "a rejection", failures), hw.ErrNoListener, "")
		}
		assert.Error(t, assert.Err(listener.Accept(assert.Context(t))), hw.ErrClosed, "listener")
		s.exchangeMessages(active, passive)
	})
}

func TestQPCreationFailureIsReportedToBothSides(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		request, dialed := s.startDial(engine.ConnConfig{})
		tooDeep := hw.QPSize{SendDepth: s.server.Info().Limits.QueueDepth + 1}
		assert.Error(t, assert.Err(request.Accept(engine.ConnConfig{QPSize: tooDeep})), hw.ErrLimit, "create its QP")
		_, err := dialed()
		rejection, _ := errors.AsType[*hw.RejectError](err)
		assert.Equal(t, "rejection", rejection, &hw.RejectError{Reason: hw.RejectNoResources})
		s.exchangeMessages(s.connect(engine.ConnConfig{}, engine.ConnConfig{}))
	})
}

func TestAcceptReturnsOnCancelOrEngineClose(t *testing.T) {
	forEachService(t, func(t *testing.T, s *service) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		assert.Error(t, assert.Err(s.listener.Accept(ctx)), context.Canceled, "")
		failure := make(chan error)
		go func() { failure <- assert.Err(s.listener.Accept(t.Context())) }()
		enginetest.Close(t, s.server)
		assert.Error(t, assert.Receive(t, "Accept to return", failure), hw.ErrClosed, "")
	})
}

// The server's MRAs keep a client waiting for several times its Timeout.
func TestMRAExtendsDialTimeout(t *testing.T) {
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		const timeout = 400 * time.Millisecond
		request, dialed := s.startDial(engine.ConnConfig{Timeout: timeout})
		start := time.Now()
		assert.WaitUntil(t, "MRAs beyond the timeout", func() bool { return network.sentCount("MRA") > 24 && time.Since(start) > timeout })
		passive := assert.Must(request.Accept(engine.ConnConfig{}))(t)
		s.exchangeMessages(assert.Must(dialed())(t), passive)
	})
}

func TestListenRejectsNonLocalAddress(t *testing.T) {
	e := enginetest.Open(t, engine.Config{Device: enginetest.NewUDPDeviceName()})
	assert.Error(t, assert.Err(e.Listen("127.0.0.1:7471")), hw.ErrInvalid, "does not have the address")
}
