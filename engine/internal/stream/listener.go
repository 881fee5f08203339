package stream

import (
	"context"
	"errors"
	"net/netip"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// A Listener accepts connections of one protocol.
type Listener struct {
	engine   *engine.Engine
	inner    *engine.Listener
	protocol Protocol
	config   Config
}

// Listen binds the service port in address.
func Listen(e *engine.Engine, address string, p Protocol, cfg Config) (*Listener, error) {
	if err := cfg.applyDefaults(e); err != nil {
		return nil, err
	}
	requests, err := e.Listen(address)
	if err != nil {
		return nil, err
	}
	return &Listener{e, requests, p, cfg}, nil
}

// Addr returns the listener's address, with the bound port.
func (l *Listener) Addr() netip.AddrPort { return l.inner.Addr() }

// Close stops listening. Accepted connections stay open.
func (l *Listener) Close() error { return l.inner.Close() }

// Accept waits for a connection. A request that cannot be accepted is rejected and logged,
// so that no peer can end the caller's accept loop.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	for {
		r, err := l.inner.Next(ctx)
		if errors.Is(err, hw.ErrClosed) {
			return nil, ErrClosed
		} else if err != nil {
			return nil, err
		}
		c, err := l.acceptRequest(r)
		if err == nil {
			return c, nil
		}
		l.engine.System().Logger().Warn("connection not accepted", "peer", r.RemoteAddr, "error", err)
	}
}

func (l *Listener) acceptRequest(r *engine.Request) (*Conn, error) {
	peer, ok := decodeHandshakeData(l.protocol, r.PrivateData)
	if !ok {
		return nil, errors.Join(ErrProtocol, r.Reject([]byte(wrongProtocolRejectData)))
	}
	cfg := l.config
	cfg.Window = min(cfg.Window, peer.window)
	c, err := connect(l.engine, l.protocol, cfg, r.Accept)
	if err != nil {
		_ = r.RejectNoResources() // r.Accept may have rejected it already.
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.post() // The peer's first control messages may have arrived before start.
	return c, nil
}
