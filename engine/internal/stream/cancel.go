package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/engine"
)

// adapterCancelDelay is how long a canceled call may still complete on an adapter before
// its QP is flushed.
const adapterCancelDelay = 2 * time.Millisecond

var (
	// ErrCanceled means that a call's cancel channel was closed.
	ErrCanceled = errors.New("canceled")
	// ErrOutcomeUnknown accompanies ErrCanceled or ErrClosed if the call had been posted.
	ErrOutcomeUnknown = errors.New("the request was posted and may still take effect")

	errCanceledAfterPost = fmt.Errorf("%w: %w", ErrCanceled, ErrOutcomeUnknown)
	errClosedAfterPost   = fmt.Errorf("%w: %w", ErrClosed, ErrOutcomeUnknown)
)

// getPostedCallError returns the error of a posted call on a connection that has failed.
// A local Close may be the cause, and a bare ErrClosed or context error would tell the
// caller that nothing was sent.
func (c *Conn) getPostedCallError() error {
	switch {
	case errors.Is(c.failure, ErrClosed):
		return errClosedAfterPost
	case c.closing:
		return fmt.Errorf("%w: %w", errClosedAfterPost, c.failure)
	}
	return c.failure
}

// cancelCall finishes k, a read, write or atomic whose cancel channel was closed.
func (c *Conn) cancelCall(k *call) {
	if k.finished {
		return
	}
	if k.queued {
		c.calls.dequeue(k)
		if k.err = errCanceledAfterPost; k.postedLength == 0 {
			c.finishCall(k, ErrCanceled)
			c.post() // Smaller calls may have been waiting behind k.
			return
		}
	}
	if c.detachBuffers(k) {
		c.finishCall(k, errCanceledAfterPost)
		c.post()
		return
	}

	delay, stop := context.WithTimeout(context.Background(), adapterCancelDelay)
	defer stop()
	if c.waitUntilFinished(k, delay.Done()) {
		return
	}
	c.fail(fmt.Errorf("%w: QP %#x was flushed to reclaim the buffer of a canceled %v from the adapter", engine.ErrQPFailed, c.conn.Num(), k.Op))
	if c.waitUntilFinished(k, nil); k.err != nil {
		k.err = errCanceledAfterPost
	}
}

// waitUntilFinished returns false if cancel is closed before k has finished.
func (c *Conn) waitUntilFinished(k *call, cancel <-chan struct{}) bool {
	for !k.finished && c.wait(&k.signal, cancel) { //nolint:revive // The condition does the work.
	}
	return k.finished
}

// detachBuffers stops the device's use of the application's memory for k, which is not
// queued. It returns false if the device is an adapter and is using that memory. It may
// release c.mu.
func (c *Conn) detachBuffers(k *call) bool {
	if len(k.Local.Buf) == 0 || k.staging.Buf != nil {
		return true
	}
	p := &c.poster
	for batch := p.batchCount; p.busy && p.batchCount == batch; { // k may be in that batch.
		p.batchPosted.Wait()
	}
	for index, s := range c.calls.slots {
		if s.call == k && !c.conn.DetachBuffers(callIDFlag|uint64(index)) {
			return false
		}
	}
	return true
}

// failQueuedCalls wakes the goroutines that wait on the rings, and fails the calls that
// have chunks left to post. A partly posted call continues, unless the connection has
// failed.
func (c *Conn) failQueuedCalls() {
	c.notify(&c.in.ready)
	c.notify(&c.out.ready)
	s := &c.calls
	for i := range s.queue.Len() {
		if k := *s.queue.At(i); k != nil && (k.postedLength == 0 || c.failure != nil) {
			s.dequeue(k)
			if k.err = c.getStateError(); k.postedLength > 0 {
				k.err = c.getPostedCallError()
			}
			if k.pendingCount == 0 {
				c.finishCall(k, k.err)
			}
		}
	}
}
