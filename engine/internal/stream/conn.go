// Package stream implements the connection under packages blocking and netconn, using only
// the engine's public API.
//
// Each end has a send ring and a receive ring of the same size, the window. Write and Send
// copy the application's bytes to the send ring. RDMA writes with immediate carry them to
// the same offsets of the peer's receive ring, from which Read and Recv copy them out. The
// immediate, a [controlMessage], carries window updates, receive credits and the EOF. The
// sender accepts only bytes for which the peer's ring has space, so they are delivered
// whether or not the peer's application reads.
//
// RDMA reads, writes and atomics use the same QP. All work requests that are ready share
// one doorbell. One actor per connection handles the completions and wakes the waiting
// goroutines.
package stream

import (
	"cmp"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
)

// ErrClosed is both [hw.ErrClosed] and [net.ErrClosed].
var ErrClosed error = closedError{}

type closedError struct{}

func (closedError) Error() string   { return net.ErrClosed.Error() }
func (closedError) Unwrap() []error { return []error{hw.ErrClosed, net.ErrClosed} }

// A Conn is one end of a connection. It is safe for concurrent use.
//
// The lock order is in.callMu or out.callMu, then memoryMu, then mu. Each callMu
// serializes the calls that use one ring. memoryMu keeps the rings and staging buffers
// mapped while a call copies without mu. Unexported methods that do not lock mu themselves
// require it.
type Conn struct {
	engine         *engine.Engine
	domain         *engine.Domain
	conn           *engine.Conn
	handler        *actor.PID
	maxInlineSize  int // the longest write that is posted inline
	maxMessageSize int // the device's limit for one request

	// memoryMu is read-locked by each call that copies, and write-locked before the memory
	// is freed.
	memoryMu sync.RWMutex
	recvMR   hw.MR // the receive ring, which the peer writes
	sendMR   hw.MR // the send ring, followed by calls.atomicResults

	stagingPool *pool.Pool // empty until Transfer uses it

	lingerTimeout time.Duration
	closeOnce     sync.Once
	closeErr      error
	released      chan struct{} // closed once the connection is freed and finalErr is set
	finalErr      error
	done          chan struct{} // closed when failure is set

	// mu guards the fields below.
	mu         sync.Mutex
	window     uint64
	failure    error // why the connection ended; nothing is posted once it is set
	started    bool  // the handshake is complete
	closing    bool
	progress   signal // wakes waitUntilDrained
	in         inbound
	out        outbound
	calls      callQueue
	poster     poster
	waitPolicy waitPolicy
}

// EngineConn returns the underlying connection.
func (c *Conn) EngineConn() *engine.Conn { return c.conn }

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns why the connection accepts no more calls, or nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.getStateError()
}

func (c *Conn) getStateError() error {
	if c.closing {
		return ErrClosed
	}
	return c.failure
}

// handleMessage is the receive function of the actor that subscribes to the connection's
// CQ.
func (c *Conn) handleMessage(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case *cq.Batch:
		c.mu.Lock()
		defer c.mu.Unlock()
		for completion := m.Next(); completion != nil; completion = m.Next() {
			c.handleCompletion(completion)
		}
		c.post()
	case *actor.Stopping:
		c.handleStop()
	}
}

func (c *Conn) handleCompletion(completion *hw.Completion) {
	if completion.Status != hw.Success {
		c.failQP()
	}
	switch {
	case completion.ID&callIDFlag != 0:
		c.completeChunk(completion)
	case completion.Status != hw.Success:
	case completion.Op.IsRecv():
		c.handleRecvCompletion(completion)
	default:
		c.handleSendCompletion(completion.ID)
	}
}

// failQP is fail after an unsuccessful completion, whose cause the engine has recorded.
func (c *Conn) failQP() {
	if c.failure == nil {
		c.fail(cmp.Or(c.conn.Err(), engine.ErrQPFailed))
	}
}

// fail ends the connection with cause, unless it has already ended. Posted requests are
// flushed, and received bytes can still be read.
func (c *Conn) fail(cause error) {
	if c.failure != nil {
		return
	}
	if errors.Is(cause, hw.ErrClosed) {
		cause = cmp.Or(c.conn.Err(), cause)
	}
	if errors.Is(cause, hw.ErrClosed) {
		cause = ErrClosed
	}
	c.failure = cause
	close(c.done)
	c.failQueuedCalls()
	c.finishSends()
	c.reportProgress()
	// Closing the QP can wait for the peer, so it runs on a goroutine. It also sends the
	// DREQ.
	go func() { _ = c.conn.Close() }() // Conn.Close reports any data loss.
}

// beginCall locks callMu, read-locks c.memoryMu and locks c.mu, until endCall.
func (c *Conn) beginCall(callMu cancelableMutex, cancel <-chan struct{}) error {
	if isClosed(cancel) || !callMu.lock(cancel) {
		if c.isClosing() {
			return ErrClosed
		}
		return ErrCanceled
	}
	c.memoryMu.RLock()
	c.mu.Lock()
	return nil
}

func (c *Conn) endCall(callMu cancelableMutex) {
	c.mu.Unlock()
	c.memoryMu.RUnlock()
	callMu.unlock()
}

func (c *Conn) isClosing() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closing
}
