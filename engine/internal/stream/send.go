package stream

import (
	"encoding/binary"
	"fmt"
	"syscall"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/memcopy"
)

// outbound is the send direction. Its positions are byte offsets in the stream.
type outbound struct {
	callMu         cancelableMutex // held while a call appends to ring
	ready          signal          // wakes the holder of callMu
	ring           []byte
	lkey           hw.Key
	peerRing       hw.Remote
	isSharedMemory bool // the peer's CPU reads ring directly, as on shm
	copier         memcopy.AdaptiveCopier

	written uint64 // copied from the application
	posted  uint64
	acked   uint64 // acknowledged by the peer's HCA
	freed   uint64 // consumed by the peer's application

	eofQueued, eofPosted bool
	sends                fifo.Queue[*call] // Sends whose messages are not acknowledged yet
}

// confirmedPosition returns the position up to which the peer is known to have received
// the stream.
func (o *outbound) confirmedPosition() uint64 { return max(o.acked, o.freed) }

// copyToRing copies p to the stream position.
func (o *outbound) copyToRing(position uint64, p []byte) {
	destination := o.ring[position&uint64(len(o.ring)-1):]
	n := min(len(destination), len(p))
	if o.isSharedMemory {
		o.copier.Copy(destination, p[:n])
	} else {
		copy(destination, p)
	}
	copy(o.ring, p[n:])
}

// waitForSpace waits until the send ring and the peer's receive ring both have minBytes
// free, and returns the number of free bytes.
func (c *Conn) waitForSpace(minBytes int, cancel <-chan struct{}) (int, error) {
	for out := &c.out; ; {
		freeBytes := int(c.window - (out.written - min(out.acked, out.freed)))
		switch err := c.getStateError(); {
		case err != nil:
			return 0, err
		case out.eofQueued:
			return 0, syscall.EPIPE
		case freeBytes >= minBytes:
			return freeBytes, nil
		case !c.wait(&out.ready, cancel):
			return 0, ErrCanceled
		}
	}
}

// appendBytes appends header and body to the send ring, which must have space for them. It
// releases c.mu during the copy.
func (c *Conn) appendBytes(header, body []byte) {
	out := &c.out
	position := out.written
	c.mu.Unlock()
	out.copyToRing(position, header)
	out.copyToRing(position+uint64(len(header)), body)
	c.mu.Lock()
	out.written += uint64(len(header) + len(body))
}

// Write returns when p has been copied to the send ring.
func (c *Conn) Write(cancel <-chan struct{}, p []byte) (n int, err error) {
	if err := c.beginCall(c.out.callMu, cancel); err != nil {
		return 0, err
	}
	defer c.endCall(c.out.callMu)
	for {
		freeBytes, err := c.waitForSpace(min(len(p)-n, 1), cancel)
		if err != nil {
			return n, err
		}
		segment := p[n:][:min(len(p)-n, freeBytes, maxSegmentSize)]
		c.appendBytes(nil, segment)
		c.post()
		if n += len(segment); n == len(p) {
			return n, nil
		}
		if isClosed(cancel) {
			return n, ErrCanceled
		}
	}
}

// CloseWrite queues the EOF, after any Write in progress.
func (c *Conn) CloseWrite() error {
	_ = c.beginCall(c.out.callMu, nil) // It fails only on cancellation.
	defer c.endCall(c.out.callMu)
	c.out.eofQueued = true
	c.post()
	return c.getStateError()
}

// MaxMessage returns the maximum length of a message. It is half the window, because a
// receiver may have consumed a quarter of the window without advertising that.
func (c *Conn) MaxMessage() int { return int(c.window / 2) }

// Send returns when the peer's HCA has acknowledged the message. A message that is in the
// send ring when cancel is closed is still sent.
func (c *Conn) Send(cancel <-chan struct{}, p []byte) error {
	if len(p) > c.MaxMessage() {
		return fmt.Errorf("%w: message has %d bytes, expected at most %d, half the Window", hw.ErrLimit, len(p), c.MaxMessage())
	}
	k, err := c.queueMessage(cancel, p)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waitPolicy.wokenCount == 0 { // As in execute.
		c.post()
	}
	if !c.waitUntilFinished(k, cancel) {
		c.finishCall(k, errCanceledAfterPost)
	}
	err, k.returned = k.err, true
	c.recycleCall(k)
	return err
}

func (c *Conn) queueMessage(cancel <-chan struct{}, p []byte) (*call, error) {
	if err := c.beginCall(c.out.callMu, cancel); err != nil {
		return nil, err
	}
	defer c.endCall(c.out.callMu)
	if _, err := c.waitForSpace(headerSize+len(p), cancel); err != nil {
		return nil, err
	}
	var header [headerSize]byte
	binary.BigEndian.PutUint32(header[:], uint32(len(p)))
	c.appendBytes(header[:], p)
	k := c.calls.allocate()
	k.position, k.pendingCount = c.out.written, 1
	c.out.sends.Push(k)
	c.finishSends() // The connection may have failed during the copy.
	return k, nil
}

// finishSends finishes the Sends whose messages are acknowledged, and all others if the
// connection has failed.
func (c *Conn) finishSends() {
	for out := &c.out; out.sends.Len() > 0; out.sends.Drop() {
		k := *out.sends.At(0)
		switch {
		case k.position <= out.confirmedPosition():
			c.finishCall(k, nil)
		case c.failure != nil:
			c.finishCall(k, c.getPostedCallError())
		default:
			return
		}
		k.pendingCount = 0
		c.recycleCall(k)
	}
}
