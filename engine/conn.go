package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine/internal/cm"
	"github.com/dpeng/dpeng/hw"
)

// ErrQPFailed means that a connection ended because its QP entered the ERROR state. The
// error that wraps it names the cause, and also wraps the [hw.Status] of a failed request.
var ErrQPFailed = errors.New("the QP entered the ERROR state")

var errConnClosed = fmt.Errorf("connection: %w", hw.ErrClosed)

// A Conn is an RC QP that Dial or Accept has connected. It has the methods of [qp.QP], such
// as PostSend, PostRecv and Close, which disconnects. If the connection ends in any other
// way, the QP is flushed, and must still be closed.
type Conn struct {
	*qp.QP
	// The CQs of the QP's send and receive queues. They are the same CQ unless
	// [ConnConfig].RecvCQ was set.
	SendCQ, RecvCQ *cq.CQ

	engine    *Engine
	domain    *Domain
	handshake hw.Handshake
	events    *actor.PID
	ownsCQ    bool
	confirmed chan struct{}
	done      chan struct{}
	closeDone func() // closes done, once

	// mu guards cause and drain. It may be acquired while owning the QP or a CQ actor.
	// No other lock is acquired while it is held.
	mu    sync.Mutex
	cause error                       // why the connection ended
	drain func(context.Context) error // ConnConfig.Drain, once the connection is open
}

// Disconnected reports that a connection has ended other than by its Close. It is
// sent as a pointer, once the QP is flushed. The QP's last completions may reach
// their subscribers later.
type Disconnected struct {
	Conn *Conn
	Err  error // as from [Conn.Err]
}

// LocalAddr returns the local address and service port.
func (c *Conn) LocalAddr() netip.AddrPort { return c.handshake.Route().Local }

// RemoteAddr returns the peer's address and service port.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.handshake.Route().Remote }

// Peer returns the private data, responder resources and initiator depth that the peer
// sent. Query returns the negotiated values and the MTU.
func (c *Conn) Peer() hw.Offer { return c.handshake.Peer() }

// Done returns a channel that is closed when the connection has ended and its QP is flushed.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil while the connection is open, and then why it ended:
// [hw.ErrClosed], [hw.ErrDisconnected], [hw.ErrTimeout] for a silent peer,
// [hw.ErrPeerLost], [ErrQPFailed], or a [*hw.RejectError] if the peer never confirmed it.
func (c *Conn) Err() error {
	c.mu.Lock()
	cause := c.cause
	c.mu.Unlock()
	if cause == nil {
		return c.explainFailure(nil) // The QP's event may not have been routed yet.
	}
	return cause
}

// explainFailure returns an ErrQPFailed with the cause that the device recorded, or else
// with fallback. It returns nil if there is neither.
func (c *Conn) explainFailure(fallback error) error {
	cause := c.QP.Err()
	if cause == nil && fallback != nil {
		cause = fmt.Errorf("QP %#x: %w", c.Num(), fallback)
	}
	if cause == nil {
		return nil
	}
	return fmt.Errorf("connection to %v: %w: %w", c.RemoteAddr(), ErrQPFailed, cause)
}

// Confirmed waits until the peer's QP is known to be ready to receive. After Dial it returns
// immediately. Data sent earlier also arrives, but may need a retransmission.
func (c *Conn) Confirmed(ctx context.Context) error {
	var err error
	select {
	case <-c.confirmed:
	case <-c.done:
		err = c.Err()
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	select {
	case <-c.confirmed: // Confirmation has priority if several cases are ready.
		return nil
	default:
		return err
	}
}

// Linger runs finish on a new goroutine, for a protocol that completes its close in the
// background. finish must close c and the memory that it used: [Domain.Close] waits for it.
// Call Linger at most once.
func (c *Conn) Linger(finish func()) {
	done := make(chan struct{})
	addToRegistry(c.engine, c.domain.lingering, c, done)
	go func() {
		defer close(done)
		defer removeFromRegistry(c.engine, c.domain.lingering, c)
		finish()
	}()
}

// handleQPClosing runs before Close flushes the QP, so that Err explains the flushed completions.
func (c *Conn) handleQPClosing() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cause = cmp.Or(c.cause, errConnClosed)
}

// handleQPClosed runs after the QP is destroyed, while the caller owns the QP actor.
func (c *Conn) handleQPClosed() {
	err := c.handshake.Close()
	if c.ownsCQ {
		err = errors.Join(err, c.SendCQ.Close())
	}
	if err != nil {
		c.engine.config.Logger.Warn("close connection", "peer", c.RemoteAddr(), "error", err)
	}
	removeIfCurrent(c.engine, c.engine.conns, c.Num(), c)
	c.closeDone()
}

// terminate records cause, flushes the QP and sends Disconnected. The last two run on a new
// goroutine, so that a receiver that blocks or dials again delays no other connection.
func (c *Conn) terminate(cause error) {
	e := c.engine
	cause = cmp.Or(c.explainFailure(nil), cause) // A peer also disconnects when a local request has failed its QP.
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return
	}
	// The QP has not begun to close, so its actor keeps e.eventSenders above zero.
	c.cause = cause
	e.eventSenders.Go(func() {
		if errors.Is(cause, hw.ErrPeerLost) {
			cm.Abort(c.handshake)
		}
		_, _ = c.Flush(), c.handshake.Close() // Either may be closed already.
		c.closeDone()
		if c.events != nil {
			e.system.Root.Send(c.events, &Disconnected{c, cause})
		}
	})
}
