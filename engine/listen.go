package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
)

// ListenConfig describes a listener. The zero value is valid.
type ListenConfig struct {
	// Backlog is the number of requests that may be waiting for the application or for
	// their peers' confirmation. Further requests are rejected. The default is 1024.
	Backlog int
}

// A Listener receives the connection requests for a service port. It is safe for
// concurrent use.
type Listener struct {
	engine   *Engine
	requests hw.Listener
}

// Listen binds the service port in "host:port". With no host, it listens on every port and
// address of the device. Service port 0 selects a free one. A service port that is
// already bound gives [hw.ErrAddrInUse].
func (e *Engine) Listen(address string) (*Listener, error) {
	return e.ListenWith(address, ListenConfig{})
}

// ListenWith is Listen with an explicit configuration.
func (e *Engine) ListenWith(address string, cfg ListenConfig) (*Listener, error) {
	l, err := e.listen(address, cfg)
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", address, err)
	}
	return l, nil
}

func (e *Engine) listen(address string, cfg ListenConfig) (*Listener, error) {
	if cfg.Backlog < 0 {
		return nil, fmt.Errorf("%w: Backlog is %d, expected 0 or more", hw.ErrInvalid, cfg.Backlog)
	}
	services, err := lookupAddress(context.Background(), address)
	if err != nil {
		return nil, err
	}
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	for _, service := range services {
		requests, listenErr := e.connector.Listen(service, cmp.Or(cfg.Backlog, 1024))
		if listenErr == nil {
			l := &Listener{e, requests}
			addToRegistry[io.Closer, io.Closer](e, e.closers, l, l)
			return l, nil
		}
		if err = cmp.Or(err, listenErr); errors.Is(listenErr, hw.ErrAddrInUse) {
			return nil, listenErr
		}
	}
	return nil, err
}

// Addr returns the listener's address and bound service port.
func (l *Listener) Addr() netip.AddrPort { return l.requests.Addr() }

// Accept waits for a request, and accepts it with the default configuration.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	return l.AcceptWith(ctx, ConnConfig{})
}

// AcceptWith is Accept with an explicit configuration. It skips a request that its sender
// has abandoned.
func (l *Listener) AcceptWith(ctx context.Context, cfg ConnConfig) (*Conn, error) {
	if err := cfg.Check(l.engine); err != nil { // An invalid cfg consumes no request.
		return nil, fmt.Errorf("accept: %w", err)
	}
	for {
		r, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		if c, err := r.Accept(cfg); !r.isAbandoned {
			return c, err
		}
	}
}

// Next waits for a request, which the caller must accept or reject. If ctx has already
// ended, it leaves every request queued.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	handshake, err := l.requests.Next(ctx)
	if err != nil {
		return nil, err
	}
	route := handshake.Route()
	return &Request{Offer: handshake.Peer(), LocalAddr: route.Local, RemoteAddr: route.Remote, engine: l.engine, handshake: handshake}, nil
}

// Close rejects the queued requests, and makes Next and Accept return [hw.ErrClosed].
// Accepted connections stay open.
func (l *Listener) Close() error {
	defer removeFromRegistry(l.engine, l.engine.closers, io.Closer(l))
	return l.requests.Close()
}
