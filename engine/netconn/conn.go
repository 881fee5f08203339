package netconn

import (
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/dpeng/dpeng/engine/internal/stream"
)

// A Conn is a [net.Conn]. Its errors are [io.EOF], or a [*net.OpError] around
// [os.ErrDeadlineExceeded], [net.ErrClosed] or the reason why the connection ended.
// [io.EOF] is returned only if the peer closed its send direction.
type Conn struct {
	inner                       *stream.Conn
	readDeadline, writeDeadline deadline
}

// Read waits for at least one byte, and copies the received bytes to p. Received bytes
// remain readable after the connection has ended.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.inner.Read(c.readDeadline.done(), p)
	return n, c.wrapError("read", err)
}

// Write returns when p has been copied to the send ring. It blocks while the window is
// full of bytes that the peer has not read.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.inner.Write(c.writeDeadline.done(), p)
	return n, c.wrapError("write", err)
}

// CloseWrite sends an EOF after the written bytes, and fails further writes. It waits for
// a Write in progress.
func (c *Conn) CloseWrite() error { return c.wrapError("close", c.inner.CloseWrite()) }

// Close fails every blocked call, and returns when the peer's HCA has acknowledged all
// written bytes, whether or not the peer reads them. If the peer is silent for 50 ms,
// Close returns nil and the connection lingers in the background for up to KeepAlive, as a
// TCP socket does. [engine.Engine.Close] waits for that, and reports any loss.
func (c *Conn) Close() error {
	err := c.inner.Close()
	c.readDeadline.set(time.Time{})
	c.writeDeadline.set(time.Time{})
	return c.wrapError("close", err)
}

// LocalAddr returns an [Addr].
func (c *Conn) LocalAddr() net.Addr { return Addr{c.inner.EngineConn().LocalAddr()} }

// RemoteAddr returns an [Addr].
func (c *Conn) RemoteAddr() net.Addr { return Addr{c.inner.EngineConn().RemoteAddr()} }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline) error {
	if err := c.inner.Err(); err != nil && errors.Is(err, net.ErrClosed) {
		return c.wrapError("set", err)
	}
	for _, d := range deadlines {
		d.set(t)
	}
	return nil
}

func (c *Conn) wrapError(op string, err error) error {
	switch {
	case err == nil || errors.Is(err, io.EOF):
		return err
	case errors.Is(err, stream.ErrCanceled):
		err = os.ErrDeadlineExceeded
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
