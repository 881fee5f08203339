// Package blocking provides RDMA as blocking function calls: messages, reads, writes and
// atomics on a connection, from any number of goroutines. The calls do not allocate, and
// concurrent calls share a doorbell. Messages are copied through a registered ring at each
// end; reads and writes use the caller's registered buffer directly.
//
// When a call has returned, the device no longer uses its buffer. When Close has returned,
// the peer can no longer access any memory through the connection.
//
// A call returns within milliseconds of the end of its context, with the context's cause.
// If the request had been posted, the error also matches [ErrOutcomeUnknown]; otherwise
// nothing was sent. The connection survives, with one exception: an adapter cannot release
// the buffer of a posted [Conn.Read] or [Conn.Write], so its QP is flushed.
//
// Both ends of a connection must use this package.
package blocking

import (
	"context"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/internal/stream"
)

// ErrProtocol means that the peer does not use this package, or violated its protocol.
var ErrProtocol = stream.ErrProtocol

// ErrOutcomeUnknown accompanies a context's cause, or [hw.ErrClosed], if the call's
// request had been posted. The request may have taken effect, or may do so later, with the
// data that the buffer held during the call. A read, write or atomic executes before the
// request of any later call, and a message arrives before any later message.
var ErrOutcomeUnknown = stream.ErrOutcomeUnknown

// Config describes one end of a connection. The zero value selects the defaults.
type Config struct {
	// Domain is the protection domain, whose regions the connection and its peer can access.
	// The default is the engine's own.
	Domain *engine.Domain
	// Window is how many bytes of messages may be buffered for the peer's Recv, and twice
	// the maximum message length. It is a power of two from 4 KiB to 128 MiB, by default 256
	// KiB. The smaller of the two ends' values applies. Each end registers two rings of this
	// size.
	Window int
	// Timeout, KeepAlive, ACKTimeout and Retries are those of [engine.ConnConfig].
	Timeout    time.Duration
	KeepAlive  time.Duration
	ACKTimeout time.Duration
	Retries    int
}

// Dial connects to a [Listener] at "host:port". It fails as [engine.Engine.Dial] does.
func Dial(ctx context.Context, e *engine.Engine, address string) (*Conn, error) {
	return Config{}.Dial(ctx, e, address)
}

// Dial is the package's Dial with these settings.
func (cfg Config) Dial(ctx context.Context, e *engine.Engine, address string) (*Conn, error) {
	c, err := stream.Dial(ctx, e, address, stream.Messages, stream.Config(cfg))
	if err != nil {
		return nil, err
	}
	return &Conn{c}, nil
}

// A Listener accepts connections. It is safe for concurrent use.
type Listener struct {
	inner *stream.Listener
}

// Listen binds the service port in "host:port", as [engine.Engine.Listen] does.
func Listen(e *engine.Engine, address string) (*Listener, error) { return Config{}.Listen(e, address) }

// Listen is the package's Listen, for connections with these settings.
func (cfg Config) Listen(e *engine.Engine, address string) (*Listener, error) {
	l, err := stream.Listen(e, address, stream.Messages, stream.Config(cfg))
	if err != nil {
		return nil, err
	}
	return &Listener{l}, nil
}

// Accept waits for a connection. A request that cannot be accepted is rejected, and logged
// to the engine's logger.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	c, err := l.inner.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return &Conn{c}, nil
}

// Addr returns the listener's address, with the bound port.
func (l *Listener) Addr() netip.AddrPort { return l.inner.Addr() }

// Close makes Accept return [hw.ErrClosed]. Accepted connections stay open.
func (l *Listener) Close() error { return l.inner.Close() }
