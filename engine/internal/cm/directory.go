package cm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/accept"
)

// A directory maps a service port to the port of a shm fabric that listens on it. Each
// listener binds an abstract Unix socket named after the fabric and the service port, and
// writes its LID and GID to every client. The kernel frees the name when the process
// exits.
//
// The value is the prefix of those names, or empty for a port that is not shm.
type directory string

const (
	entrySize = 2 + len(hw.GID{})
	// lookupRetryInterval applies while the socket's backlog is full.
	lookupRetryInterval = 10 * time.Millisecond
)

// newDirectory returns the directory of a port, given the name of its device.
func newDirectory(device string, port int) directory {
	ports := strings.Split(device, ",")
	if port > len(ports) {
		return ""
	}
	if kind, fabric, _ := strings.Cut(ports[port-1], ":"); kind == "shm" {
		return directory(fmt.Sprintf("@dpeng/%d/%s/cm", os.Geteuid(), fabric))
	}
	return ""
}

func (d directory) formatSocketName(service uint16) string { return fmt.Sprint(d, "/", service) }

// An entry is a listener's socket in a directory.
type entry struct {
	socket net.Listener
	done   chan struct{}
}

func (m *Manager) publish(p *port, service uint16) (io.Closer, error) {
	info, err := m.device.Port(p.num)
	if err != nil {
		return nil, err
	}
	socket, err := net.Listen("unix", p.directory.formatSocketName(service))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("%w: another listener on the fabric has service port %d", hw.ErrAddrInUse, service)
	}
	if err != nil {
		return nil, err
	}
	e := &entry{socket, make(chan struct{})}
	go e.serve(append(bigEndian.AppendUint16(nil, uint16(info.LID)), info.GIDs[0][:]...), m.logger)
	return e, nil
}

func (e *entry) serve(data []byte, logger *slog.Logger) {
	defer close(e.done)
	for {
		conn, err := accept.Next(e.socket.Accept, logger)
		if err != nil {
			return
		}
		_, _ = conn.Write(data) // It cannot block on a new socket, and fails only if the client has closed.
		_ = conn.Close()
	}
}

func (e *entry) Close() error {
	err := e.socket.Close()
	<-e.done
	return err
}

// lookup returns the port that listens on a service port.
func (d directory) lookup(ctx context.Context, service uint16) (hw.LID, hw.GID, error) {
	data, err := d.readEntry(ctx, service)
	for errors.Is(err, unix.EAGAIN) && ctx.Err() == nil {
		select {
		case <-time.After(lookupRetryInterval):
			data, err = d.readEntry(ctx, service)
		case <-ctx.Done():
		}
	}
	switch {
	case err == nil:
		return hw.LID(bigEndian.Uint16(data[:])), hw.GID(data[2:]), nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ECONNRESET), errors.Is(err, io.EOF):
		err = &hw.RejectError{Reason: hw.RejectNoListener}
	}
	return 0, hw.GID{}, err
}

func (d directory) readEntry(ctx context.Context, service uint16) (data [entrySize]byte, err error) {
	conn, err := net.Dial("unix", d.formatSocketName(service)) // A full backlog gives EAGAIN, so it never blocks.
	if err != nil {
		return data, err
	}
	defer func() { _ = conn.Close() }() // Nothing was written.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, err = io.ReadFull(conn, data[:])
	return data, err
}
