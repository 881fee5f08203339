package stream

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/dpeng/dpeng/internal/memcopy"
)

// inbound is the receive direction. Its positions are byte offsets in the stream.
type inbound struct {
	callMu cancelableMutex // held during Read and Recv
	ready  signal          // wakes the holder of callMu
	ring   []byte

	received   uint64
	consumed   uint64 // read by the application
	advertised uint64 // reported to the peer as consumed

	eofReceived   bool
	usedRecvCount int // completed receives that have not been reposted
}

// copyFromRing fills p from the stream position.
func (i *inbound) copyFromRing(p []byte, position uint64) {
	contiguous := i.ring[position&uint64(len(i.ring)-1):]
	n := min(len(contiguous), len(p))
	memcopy.Copy(p, contiguous[:n])
	copy(p[n:], i.ring)
}

// waitForData waits until minBytes can be read, and returns how many can.
func (c *Conn) waitForData(minBytes int, cancel <-chan struct{}) (int, error) {
	for in := &c.in; ; {
		switch available := int(in.received - in.consumed); {
		case c.closing:
			return 0, ErrClosed
		case available >= minBytes:
			return available, nil
		case in.eofReceived && available > 0:
			return 0, io.ErrUnexpectedEOF
		case in.eofReceived:
			return 0, io.EOF
		case c.failure != nil:
			return 0, c.failure
		case !c.wait(&in.ready, cancel):
			return 0, ErrCanceled
		}
	}
}

// consumeBytes skips headerLength bytes, fills p, and frees both in the ring. It releases
// c.mu during the copy.
func (c *Conn) consumeBytes(headerLength int, p []byte) {
	in := &c.in
	position := in.consumed + uint64(headerLength)
	c.mu.Unlock()
	in.copyFromRing(p, position)
	c.mu.Lock()
	if in.consumed = position + uint64(len(p)); in.consumed-in.advertised >= c.window/4 {
		c.post()
	}
}

// Read waits for at least one byte, and copies the received bytes to p.
func (c *Conn) Read(cancel <-chan struct{}, p []byte) (n int, err error) {
	if err := c.beginCall(c.in.callMu, cancel); err != nil {
		return 0, err
	}
	defer c.endCall(c.in.callMu)
	available, err := c.waitForData(min(len(p), 1), cancel)
	// Each segment is freed after its copy, so that the peer can refill the ring meanwhile.
	for p = p[:min(len(p), available)]; n < len(p); n += maxSegmentSize {
		c.consumeBytes(0, p[n:min(n+maxSegmentSize, len(p))])
	}
	return len(p), err
}

// Recv copies the next message to p, and returns its length. A message longer than p is
// not consumed.
func (c *Conn) Recv(cancel <-chan struct{}, p []byte) (int, error) {
	if err := c.beginCall(c.in.callMu, cancel); err != nil {
		return 0, err
	}
	defer c.endCall(c.in.callMu)
	if _, err := c.waitForData(headerSize, cancel); err != nil {
		return 0, err
	}
	var header [headerSize]byte
	c.in.copyFromRing(header[:], c.in.consumed)
	n := int(binary.BigEndian.Uint32(header[:]))
	switch {
	case n > c.MaxMessage():
		err := fmt.Errorf("%v: %w: a message of %d bytes, expected at most %d", c.conn.RemoteAddr(), ErrProtocol, n, c.MaxMessage())
		c.fail(err)
		return 0, err
	case n > len(p):
		return n, fmt.Errorf("%w: buffer has %d bytes, expected at least the message's %d", io.ErrShortBuffer, len(p), n)
	}
	if _, err := c.waitForData(headerSize+n, cancel); err != nil {
		return 0, err
	}
	c.consumeBytes(headerSize, p[:n])
	return n, nil
}
