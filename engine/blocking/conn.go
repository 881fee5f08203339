package blocking

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/dpeng/dpeng/engine/internal/stream"
	"github.com/dpeng/dpeng/hw"
)

// A Conn is a reliable connection. It is safe for concurrent use. Its calls block, so
// do not make them in a completion handler.
//
// A call with an unregistered buffer, a misaligned atomic or a range beyond its [Region]
// fails with [hw.ErrInvalid] and posts nothing. A request that the peer rejects, such as
// one with a wrong key, fails with an error that matches its [hw.Status], and ends the
// connection. A Conn that has ended must still be closed.
type Conn struct{ inner *stream.Conn }

// Send sends p, of up to [Conn.MaxMessage] bytes, as one message, and returns when the
// peer's HCA has acknowledged it. It blocks while the window is full of messages that the
// peer has not received. p need not be registered.
func (c *Conn) Send(ctx context.Context, p []byte) error {
	return translateError(ctx, c.inner.Send(ctx.Done(), p))
}

// Recv copies the next message to p, and returns its length. If p is too short, it returns
// that length with [io.ErrShortBuffer] and does not consume the message. Received messages
// remain readable after the connection has ended. After the last one, Recv returns
// [io.EOF] if the peer called Close, and otherwise [Conn.Err].
func (c *Conn) Recv(ctx context.Context, p []byte) (int, error) {
	n, err := c.inner.Recv(ctx.Done(), p)
	return n, translateError(ctx, err)
}

// MaxMessage returns the maximum length of a message.
func (c *Conn) MaxMessage() int { return c.inner.MaxMessage() }

// Read fills dst from the peer's memory at src, with no intermediate copy.
func (c *Conn) Read(ctx context.Context, dst hw.SGE, src hw.Remote) error {
	_, err := c.do(ctx, stream.Request{Op: hw.OpRead, Local: dst, Remote: src})
	return err
}

// Write copies src to the peer's memory at dst, and returns when the peer's HCA has
// acknowledged it. The data is visible to the peer once it has received a later message.
func (c *Conn) Write(ctx context.Context, src hw.SGE, dst hw.Remote) error {
	_, err := c.do(ctx, stream.Request{Op: hw.OpWrite, Local: src, Remote: dst})
	return err
}

// FetchAdd adds delta to the peer's 8-byte aligned word, and returns its previous value.
func (c *Conn) FetchAdd(ctx context.Context, word hw.Remote, delta uint64) (old uint64, err error) {
	return c.do(ctx, stream.Request{Op: hw.OpFetchAdd, Remote: word, Operand: delta})
}

// CompareSwap stores swap in the peer's 8-byte aligned word if the word equals compare,
// and returns its previous value.
func (c *Conn) CompareSwap(ctx context.Context, word hw.Remote, compare, swap uint64) (old uint64, err error) {
	return c.do(ctx, stream.Request{Op: hw.OpCompareSwap, Remote: word, Operand: swap, Compare: compare})
}

func (c *Conn) do(ctx context.Context, r stream.Request) (uint64, error) {
	old, err := c.inner.Do(ctx.Done(), r)
	return old, translateError(ctx, err)
}

// translateError replaces the stream's cancellation error with ctx's cause.
func translateError(ctx context.Context, err error) error {
	switch {
	case err == nil || !errors.Is(err, stream.ErrCanceled):
		return err
	case errors.Is(err, ErrOutcomeUnknown):
		return fmt.Errorf("%w: %w", context.Cause(ctx), ErrOutcomeUnknown)
	}
	return context.Cause(ctx)
}

// LocalAddr returns this end's address and service port.
func (c *Conn) LocalAddr() netip.AddrPort { return c.inner.EngineConn().LocalAddr() }

// RemoteAddr returns the peer's address and service port.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.inner.EngineConn().RemoteAddr() }

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.inner.Done() }

// Err returns nil while the connection is established, and then why it ended: an error of
// [engine.Conn.Err], or [ErrProtocol].
func (c *Conn) Err() error { return c.inner.Err() }

// Close waits for the posted requests to complete, fails all other calls with
// [hw.ErrClosed], disconnects, and frees the connection's memory. It does not wait for a
// peer that is silent for 50 ms: the posted calls then fail too, and the connection
// lingers in the background for up to KeepAlive to deliver the EOF.
func (c *Conn) Close() error { return c.inner.Close() }
