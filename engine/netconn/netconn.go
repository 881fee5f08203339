// Package netconn implements [net.Conn] and [net.Listener] over a reliable RDMA
// connection, with deadlines, half-close and flow control. Write copies to a registered
// ring, RDMA writes carry the bytes to a ring at the peer, and Read copies them out.
// Neither allocates.
//
// Both ends of a connection must use this package.
package netconn

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/internal/stream"
)

const network = "rdma"

// ErrProtocol means that the peer does not use this package, or violated its protocol.
var ErrProtocol = stream.ErrProtocol

// An Addr is an address and an RDMA-CM service port.
type Addr struct{ netip.AddrPort }

// Network returns "rdma".
func (Addr) Network() string { return network }

// Config describes one end of a connection. The zero value selects the defaults.
type Config struct {
	// Domain is the protection domain. The default is the engine's own.
	Domain *engine.Domain
	// Window is how many bytes may be buffered for the peer's Read. It is a power of two
	// from 4 KiB to 128 MiB, by default 256 KiB. The smaller of the two ends' values
	// applies. Each end registers two rings of this size.
	Window int
	// Timeout, KeepAlive, ACKTimeout and Retries are those of [engine.ConnConfig].
	Timeout    time.Duration
	KeepAlive  time.Duration
	ACKTimeout time.Duration
	Retries    int
}

// Dial connects to a listener at "host:port". It fails as [engine.Engine.Dial]
// does. The connection is a [*Conn].
func Dial(ctx context.Context, e *engine.Engine, address string) (net.Conn, error) {
	return Config{}.Dial(ctx, e, address)
}

// Dial is the package's Dial with these settings.
func (cfg Config) Dial(ctx context.Context, e *engine.Engine, address string) (net.Conn, error) {
	c, err := stream.Dial(ctx, e, address, stream.Stream, stream.Config(cfg))
	if err != nil {
		return nil, err
	}
	return &Conn{inner: c}, nil
}

// Listen binds the service port in "host:port", as [engine.Engine.Listen] does. The
// listener's connections are [*Conn]. A request that it cannot accept is rejected, and
// logged to the engine's logger.
func Listen(e *engine.Engine, address string) (net.Listener, error) {
	return Config{}.Listen(e, address)
}

// Listen is the package's Listen, for connections with these settings.
func (cfg Config) Listen(e *engine.Engine, address string) (net.Listener, error) {
	l, err := stream.Listen(e, address, stream.Stream, stream.Config(cfg))
	if err != nil {
		return nil, err
	}
	return listener{l}, nil
}

type listener struct{ inner *stream.Listener }

func (l listener) Addr() net.Addr { return Addr{l.inner.Addr()} }
func (l listener) Close() error   { return l.inner.Close() }

func (l listener) Accept() (net.Conn, error) {
	c, err := l.inner.Accept(context.Background())
	if err != nil {
		return nil, &net.OpError{Op: "accept", Net: network, Addr: l.Addr(), Err: err}
	}
	return &Conn{inner: c}, nil
}
