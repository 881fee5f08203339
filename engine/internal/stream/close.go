package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// closeIdleTimeout is how long Close waits for the peer's next acknowledgement before it
// returns and leaves the connection to linger.
const closeIdleTimeout = 50 * time.Millisecond

// Close rejects further calls, sends the remaining bytes and an EOF, disconnects and frees
// the connection. It returns an error if bytes were lost, unless the peer closed first. If
// the peer acknowledges nothing for closeIdleTimeout, Close returns nil and the connection
// lingers in the background. In both cases the connection no longer uses the application's
// memory.
func (c *Conn) Close() error {
	c.closeOnce.Do(func() {
		if c.sendEOF(); c.waitUntilDrained(closeIdleTimeout) {
			c.finishClose()
			c.closeErr = c.finalErr
			return
		}
		c.reclaimMemory()
		c.conn.Linger(c.linger)
	})
	return c.closeErr
}

// sendEOF fails the calls that have not been posted, and queues the EOF.
func (c *Conn) sendEOF() {
	c.mu.Lock()
	c.closing = true
	c.failQueuedCalls()
	c.mu.Unlock()
	_ = c.stagingPool.Close() // This fails the waiting Gets. release frees the buffers in use.

	_ = c.CloseWrite() // It always reports that the connection is closing.
}

// reportProgress wakes waitUntilDrained.
func (c *Conn) reportProgress() {
	if c.closing {
		c.notify(&c.progress)
	}
}

// waitUntilDrained waits until the peer has acknowledged everything or the connection has
// failed, and no call is posted. It returns false if nothing completes for idleTimeout.
func (c *Conn) waitUntilDrained(idleTimeout time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.calls.inflightCount() > 0 || c.failure == nil && (!c.out.eofPosted || c.poster.inflightMessageCount > 0) {
		timeout, stop := context.WithTimeout(context.Background(), idleTimeout)
		progressed := c.wait(&c.progress, timeout.Done())
		if stop(); !progressed {
			return false
		}
	}
	return true
}

// reclaimMemory finishes the calls that wait for the peer, and revokes the access of both the
// device and the peer to the application's memory. If it cannot, it closes the QP.
func (c *Conn) reclaimMemory() {
	if len(c.calls.slots) == 0 {
		return // The Stream protocol only copies.
	}
	revokeErr := c.conn.RevokeAccess()
	c.mu.Lock()
	detached := c.abandonCalls()
	if !detached || revokeErr != nil {
		c.fail(fmt.Errorf("%w for %v during Close", hw.ErrTimeout, closeIdleTimeout))
	}
	failed := c.failure != nil
	c.mu.Unlock()
	if failed {
		_ = c.conn.Close() // finishClose reports any data loss.
	}
}

// abandonCalls finishes every call, and reports whether the device released their buffers.
func (c *Conn) abandonCalls() bool {
	for i := range c.out.sends.Len() {
		c.finishCall(*c.out.sends.At(i), errClosedAfterPost)
	}
	if k := c.calls.peek(); k != nil {
		c.calls.dequeue(k)
		if k.err = errClosedAfterPost; k.pendingCount == 0 {
			c.finishCall(k, k.err)
		}
	}
	for i := range c.calls.slots {
		if k := c.calls.slots[i].call; k != nil && !k.finished {
			if !c.detachBuffers(k) {
				return false
			}
			c.finishCall(k, errClosedAfterPost)
		}
	}
	c.post()
	return true
}

func (c *Conn) linger() {
	if !c.waitUntilDrained(c.lingerTimeout) {
		c.abort(fmt.Errorf("%w for %v after Close", hw.ErrTimeout, c.lingerTimeout))
	}
	c.finishClose()
	c.logDataLoss(c.finalErr)
}

// logDataLoss logs err, which no caller can receive, unless it is nil.
func (c *Conn) logDataLoss(err error) {
	if err != nil {
		c.engine.System().Logger().Warn("closed connection lost data", "peer", c.conn.RemoteAddr(), "error", err)
	}
}

// checkDataLoss returns an error if written bytes are unacknowledged, unless the peer
// closed first. The connection must be drained or have failed.
func (c *Conn) checkDataLoss() error {
	peerClosed := errors.Is(c.failure, hw.ErrDisconnected) && !errors.Is(c.failure, hw.ErrPeerLost)
	if lost := c.out.written - c.out.confirmedPosition(); lost > 0 && !peerClosed {
		return fmt.Errorf("the last %d bytes to %v may not have arrived: %w", lost, c.conn.RemoteAddr(), c.failure)
	}
	return nil
}

// abort closes the connection without waiting for the peer.
func (c *Conn) abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closing = true
	c.fail(cause)
}

// finishClose frees the connection, and sets c.finalErr.
func (c *Conn) finishClose() {
	defer close(c.released)
	c.mu.Lock()
	lossErr := c.checkDataLoss()
	c.mu.Unlock()
	c.finalErr = errors.Join(lossErr, c.release())
}

// drain implements [engine.ConnConfig].Drain. It is Close, but also waits until the
// connection has stopped lingering, and aborts it when ctx ends.
func (c *Conn) drain(ctx context.Context) error {
	c.mu.Lock()
	mustWait := c.started && (c.failure == nil || c.closing)
	c.mu.Unlock()
	if !mustWait {
		return nil
	}
	defer context.AfterFunc(ctx, func() { c.abort(context.Cause(ctx)) })()
	_ = c.Close() // Its error is c.finalErr.
	<-c.released
	return c.finalErr
}

// handleStop runs when the handler stops. Unless Close came first, the engine is closing
// a connection that had failed, and frees its memory next.
func (c *Conn) handleStop() {
	var lossErr error
	c.mu.Lock()
	if !c.closing && c.failure != nil {
		lossErr = c.checkDataLoss()
	}
	c.mu.Unlock()
	c.logDataLoss(lossErr)
	c.waitForMemoryUsers()
}

// waitForMemoryUsers fails all calls, and returns when none uses the connection's memory.
func (c *Conn) waitForMemoryUsers() {
	c.mu.Lock()
	c.closing = true
	c.fail(ErrClosed)
	c.failQueuedCalls()
	c.mu.Unlock()
	c.memoryMu.Lock()
	defer c.memoryMu.Unlock()
	c.in.ring, c.out.ring = nil, nil
}

// release frees whatever has been created for the connection.
func (c *Conn) release() (err error) {
	if c.conn != nil {
		err = c.conn.Close()
		<-c.conn.SendCQ.Done()
		c.waitForMemoryUsers()
	}
	if c.handler != nil {
		c.engine.System().Root.Stop(c.handler)
	}
	for _, mr := range []hw.MR{c.recvMR, c.sendMR} {
		if mr != nil {
			err = errors.Join(err, mr.Close())
		}
	}
	return errors.Join(err, c.stagingPool.Close())
}
