package baseline

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/netconn"
)

// streamBufferSize is the size of the client's and the server's bufio buffers.
// Larger messages bypass them.
const streamBufferSize = 64 << 10

// A halfCloser is a TCP or a netconn connection. The same code runs on both.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (w workload) serveNetConn(e *engine.Engine, control net.Conn) error {
	l, err := netconn.Listen(e, ":0")
	if err != nil {
		return err
	}
	if err := sendAddress(control, e, l.Addr().(netconn.Addr).AddrPort); err != nil {
		return err
	}
	conn, err := l.Accept()
	if err != nil {
		return err
	}
	return w.serveStream(conn)
}

func (w workload) runNetConnClient(ctx context.Context, e *engine.Engine, address string, d time.Duration) (float64, error) {
	conn, err := netconn.Dial(ctx, e, address)
	if err != nil {
		return 0, err
	}
	sample, err := w.runStreamClient(conn.(halfCloser), d)
	return sample, errors.Join(err, conn.Close())
}

// serveStream reads messages, echoes each if w.Echo is set, and closes conn at EOF.
func (w workload) serveStream(conn net.Conn) error {
	in, message := bufio.NewReaderSize(conn, streamBufferSize), make([]byte, w.Size)
	_, err := conn.Write(message[:1]) // Tell the client that the server is ready.
	for err == nil {
		if _, err = io.ReadFull(in, message); err == nil && w.Echo {
			_, err = conn.Write(message)
		}
	}
	return closeOnEOF(conn, err)
}

// runStreamClient measures the one-way latency on conn if w.Echo is set, and
// otherwise the message rate.
func (w workload) runStreamClient(conn halfCloser, d time.Duration) (float64, error) {
	message := allocTouched(w.Size)
	if _, err := conn.Read(message[:1]); err != nil {
		return 0, err
	}
	if !w.Echo {
		return measureStreamRate(conn, message, d)
	}
	return measureOneWayLatency(d, 1, func() error {
		_, err := conn.Write(message)
		if err == nil {
			_, err = io.ReadFull(conn, message)
		}
		return err
	})
}

// measureStreamRate writes message repeatedly for d, and returns the messages per
// second up to the time that the server has read the last one.
func measureStreamRate(conn halfCloser, message []byte, d time.Duration) (float64, error) {
	out, sent, start := bufio.NewWriterSize(conn, streamBufferSize), 0, time.Now()
	for time.Since(start) < d {
		for range max(1, streamBufferSize/len(message)) {
			if _, err := out.Write(message); err != nil {
				return 0, err
			}
			sent++
		}
	}
	if err := errors.Join(out.Flush(), conn.CloseWrite()); err != nil {
		return 0, err
	}
	_, err := io.Copy(io.Discard, conn)
	return float64(sent) / time.Since(start).Seconds(), err
}
