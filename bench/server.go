package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness/child"
	"github.com/dpeng/dpeng/bench/internal/harness/control"
)

const (
	// maxClients limits open control connections. Only one of them runs a test at a time.
	maxClients = 16
	// busyTimeout is how long a client waits for the previous run to release its resources.
	busyTimeout = 3 * time.Second
	// readyDelay lets the client's pollers go to sleep. A busy Go process polls its
	// sockets only every 10 ms, so the client would start up to 10 ms after the server.
	readyDelay = 2 * time.Millisecond
)

// Serve serves clients one at a time until ctx is done, and closes listener. It logs
// a failed run or an invalid connection, and continues.
//
// There is no authentication: anyone who can connect can run tests, within fixed
// limits on memory and QPs.
func Serve(ctx context.Context, listener net.Listener, opts Options) error {
	defer func() { _ = listener.Close() }() // acceptClients closes it too, if reached.
	return opts.runAs(serverSide, func() error {
		// Detect an invalid device, port or GID index before the first client connects.
		probe, err := openEndpoint(opts.open, Params{Test: SendLat}, opts.Adapter)
		if err != nil {
			return err
		}
		if err := errors.Join(probe.initLocalAddress(netip.Addr{}), probe.driver.close()); err != nil {
			return err
		}
		return newServer(opts).acceptClients(ctx, listener)
	})
}

var childServer = child.Register("bench", func(conn net.Conn, opts Options) error {
	return opts.runAs(serverSide, func() error {
		_ = newServer(opts).serveClient(context.Background(), conn) // The client receives the error.
		return nil
	})
})

// ServeIfChild must be called at the start of main by a program that calls [Run]
// without a server, or soak.Run without peers. Those functions start a second process
// of the same executable, in which ServeIfChild runs the peer and exits. In any other
// process it returns immediately.
func ServeIfChild() { child.Main() }

type server struct {
	open    opener
	adapter Adapter
	logger  *slog.Logger
	runLock chan struct{} // full during a run, because concurrent runs would distort each other
}

func newServer(opts Options) *server {
	return &server{opts.open, opts.Adapter, cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)), make(chan struct{}, 1)}
}

func (s *server) acceptClients(ctx context.Context, listener net.Listener) error {
	s.logger.Info("listening", "address", listener.Addr())
	return control.Serve(ctx, listener, maxClients, s.logger, func(conn net.Conn) {
		if err := s.serveClient(ctx, conn); err != nil {
			s.logger.Warn("run failed", "client", conn.RemoteAddr(), "error", err)
		} else {
			s.logger.Info("run done", "client", conn.RemoteAddr())
		}
	})
}

// serveClient runs one client's test, and closes conn.
func (s *server) serveClient(ctx context.Context, conn net.Conn) error {
	c, hello, err := protocol.Accept(ctx, conn)
	if err != nil {
		return err
	}
	e, err := s.beginRun(hello)
	if err != nil {
		c.CloseWithError(err)
		return err
	}
	defer func() { <-s.runLock }()
	s.logger.Info("run started", "client", conn.RemoteAddr(), "test", e.plan.Test)
	err = runServerSession(ctx, newSession(e, c), hello.Address)
	if err != nil && ctx.Err() != nil {
		err = errors.New("the server was stopped")
	}
	c.CloseWithError(err) // Before the device closes, so the client gets err before its QPs fail.
	return errors.Join(err, e.driver.close())
}

// beginRun acquires runLock and opens an endpoint for hello's parameters. On success the
// caller must release runLock.
func (s *server) beginRun(hello message) (*endpoint, error) {
	if err := hello.checkKind(kindHello); err != nil {
		return nil, err
	}
	select {
	case s.runLock <- struct{}{}:
	case <-time.After(busyTimeout):
		return nil, errors.New("the server is busy with another client")
	}
	e, err := openEndpoint(s.open, hello.Params, s.adapter)
	if err != nil {
		<-s.runLock
	}
	return e, err
}

// connectToClient connects the QPs to the client's, and sends the welcome message.
func connectToClient(ctx context.Context, s *session, peer address) error {
	err := s.initLocalAddress(s.control.LocalIP())
	if err == nil {
		err = s.setPeerAddress(peer)
	}
	if err != nil {
		return err
	}
	var states []qpState
	sendWelcome := func() { s.control.Send(message{Kind: kindWelcome, Address: s.address}) }
	if s.plan.CM {
		states, err = s.acceptConnections(ctx, s.control.LocalIP(), sendWelcome)
	} else if states, err = s.connectQPs(); err == nil {
		sendWelcome()
	}
	if err == nil {
		s.startWorker(states, s.plan.role(false))
	}
	return err
}

// runServerSession runs the phases that the client requests.
func runServerSession(ctx context.Context, s *session, peer address) error {
	defer s.ticker.Stop()
	if err := connectToClient(ctx, s, peer); err != nil {
		return err
	}
	for {
		m, err := s.control.Receive(ctx, replyTimeout)
		switch {
		case err != nil || m.Kind == kindBye:
			return err
		case m.Kind == kindStop: // The client sent it before it received the server's done.
			continue
		}
		if err := m.checkKind(kindStart); err != nil {
			return err
		}
		if err := runServerPhase(ctx, s, m.Phase); err != nil {
			return err
		}
	}
}

func runServerPhase(ctx context.Context, s *session, ph phase) error {
	if ph.Size < s.plan.minSize() || ph.Size > s.plan.Size || ph.Iterations < 0 || ph.Duration < 0 || ph.Rate < 0 || ph.Rate > s.plan.Rate {
		return fmt.Errorf("invalid phase %+v: expected size %d to %d, rate 0 to %d and no negative limit", ph, s.plan.minSize(), s.plan.Size, s.plan.Rate)
	}
	s.driver.execute(func() { s.worker.preparePhase(ph) })
	if s.plan.Bidirectional {
		time.Sleep(readyDelay)
	}
	before := s.readMallocCount()
	s.control.Send(message{Kind: kindReady})
	s.driver.execute(s.startPhase)
	var cond waitCondition
	if err := s.waitUntil(ctx, &cond, func() bool { return cond.finished && cond.peer != nil }); err != nil {
		return err
	}
	allocs := s.readMallocCount() - before

	report, err := s.collectReport(ph, cond.peer)
	if err != nil {
		return err
	}
	report.Allocs = allocs
	s.control.Send(message{Kind: kindDone, Report: report})
	return nil
}
