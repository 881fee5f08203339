// Package control is the TCP channel between the processes of a test command.
//
// A command defines its messages with a [Protocol]. The client dials and sends a
// hello message, and the server accepts. Each message is one line of JSON whose
// first member is the protocol version:
//
//	{"dpeng_bench":2,"message":{...}}
//	{"dpeng_bench":2,"error":{"text":"...","matches":["bad input"]}}
//
// One goroutine per connection reads the lines, checks their length and version,
// and delivers the messages to [Conn.Messages]. The first error, or an error sent by
// the peer, terminates the connection. There is no authentication.
package control

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"
)

const (
	heartbeatInterval = time.Second
	writeTimeout      = time.Minute // applies if Protocol.IdleTimeout is 0
)

// A Conn is one side of a control channel.
type Conn[M any] struct {
	protocol   *Protocol[M]
	conn       net.Conn
	messages   chan M
	err        error // written before messages is closed
	closing    chan struct{}
	closeOnce  sync.Once
	goroutines sync.WaitGroup
}

// Open starts the protocol on conn, and takes ownership of conn.
func (p *Protocol[M]) Open(conn net.Conn) *Conn[M] {
	c := &Conn[M]{protocol: p, conn: conn, messages: make(chan M), closing: make(chan struct{})}
	c.goroutines.Go(func() {
		defer close(c.messages)
		c.err = c.readMessages()
	})
	if p.IdleTimeout > 0 {
		c.goroutines.Go(c.sendHeartbeats)
	}
	return c
}

// LocalIP returns the local address of the TCP connection.
func (c *Conn[M]) LocalIP() netip.Addr {
	local, _ := c.conn.LocalAddr().(*net.TCPAddr)
	return local.AddrPort().Addr().Unmap()
}

// Messages returns the channel of received messages. It is closed when the
// connection terminates.
func (c *Conn[M]) Messages() <-chan M { return c.messages }

// Err returns why the connection terminated. Call it only after the channel of
// [Conn.Messages] is closed.
func (c *Conn[M]) Err() error { return c.err }

func (c *Conn[M]) readMessages() error {
	p := c.protocol
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, p.MaxMessageSize)
	for c.renewReadDeadline() && lines.Scan() && lines.Err() == nil {
		if len(lines.Bytes()) == 0 && p.IdleTimeout > 0 {
			continue // a heartbeat
		}
		m, err := p.Decode(lines.Bytes())
		if err != nil {
			return err
		}
		select {
		case c.messages <- m:
		case <-c.closing:
			return net.ErrClosed
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return p.Violationf("it sent a line of more than %d bytes", p.MaxMessageSize)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("no heartbeat from the peer for %v", p.IdleTimeout)
	default:
		return fmt.Errorf("lost the control connection to the peer: %w", cmp.Or(err, io.EOF))
	}
}

func (c *Conn[M]) renewReadDeadline() bool {
	return c.protocol.IdleTimeout == 0 || c.conn.SetReadDeadline(time.Now().Add(c.protocol.IdleTimeout)) == nil
}

func (c *Conn[M]) sendHeartbeats() {
	ticker := time.NewTicker(heartbeatInterval)
	defer ticker.Stop()
	for emptyLine := []byte{'\n'}; ; {
		select {
		case <-ticker.C:
			c.writeLine(emptyLine)
		case <-c.closing:
			return
		}
	}
}

func (c *Conn[M]) writeLine(line []byte) {
	_ = c.conn.SetWriteDeadline(time.Now().Add(cmp.Or(c.protocol.IdleTimeout, writeTimeout)))
	_, _ = c.conn.Write(line) // See Send.
}

// Send writes m. It does not return write errors: the reader reports a lost
// connection, and may first receive the peer's error, which is more specific.
func (c *Conn[M]) Send(m M) { c.writeLine(c.protocol.Encode(m)) }

// Receive returns the next message. It fails if the connection terminates, timeout
// expires or ctx is done.
func (c *Conn[M]) Receive(ctx context.Context, timeout time.Duration) (m M, err error) {
	select {
	case m, ok := <-c.messages:
		if !ok {
			return m, c.err
		}
		return m, nil
	case <-time.After(timeout):
		return m, fmt.Errorf("no message from the peer within %v", timeout)
	case <-ctx.Done():
		return m, ctx.Err()
	}
}

// Close closes the connection and waits for its goroutines. It is idempotent.
func (c *Conn[M]) Close() { c.CloseWithError(nil) }

// CloseWithError is Close, but first sends cause unless it is nil. The peer receives
// it as a [*RemoteError].
func (c *Conn[M]) CloseWithError(cause error) {
	c.closeOnce.Do(func() {
		if cause != nil {
			c.writeLine(c.protocol.encodeError(cause))
		}
		close(c.closing)
		_ = c.conn.Close() // Nothing is buffered in this process.
		c.goroutines.Wait()
	})
}
