package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/accept"
	"github.com/dpeng/dpeng/internal/mmap"
)

const (
	helloTimeout  = 10 * time.Second // from accept to the peer's hello
	maxHandshakes = 64               // concurrent
)

var errTooManyPeers = fmt.Errorf("%w: a shm port supports at most %d sessions", hw.ErrLimit, maxPeers)

// dial starts a session. It does not wait for the peer: requests can be written to the ring
// before the peer has accepted.
func (l *link) dial(lid hw.LID) (s *session, err error) {
	if l.dialErr = nil; len(l.sessions) >= maxPeers {
		return nil, errTooManyPeers
	}
	var (
		ch      = new(channel)
		segment *mmap.Segment
	)
	if ch.conn, err = net.DialUnix(network, nil, l.address(lid)); err == nil {
		if segment, err = l.sendHello(ch); err != nil {
			ch.close()
		}
	}
	if l.dialErr = err; isAbsent(err) {
		return nil, nil //nolint:nilnil // As on a real fabric, an absent port is no error until a request times out.
	}
	if err != nil {
		return nil, fmt.Errorf("reach LID %d: %w", lid, err)
	}
	s = newSession(l, lid, ch, segment, true)
	l.addSession(s)
	return s, nil
}

// isAbsent reports whether err means that a port does not exist, has a full backlog, or
// closed during the handshake.
func isAbsent(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
}

func (l *link) sendHello(ch *channel) (*mmap.Segment, error) {
	if err := checkUser(ch.conn); err != nil {
		return nil, err
	}
	segment, err := mmap.NewSegment("dpeng-session", sessionSize, mmap.Writable)
	if err != nil {
		return nil, err
	}
	if err := ch.send(message{Kind: hello, LID: l.lid}, segment.File()); err != nil {
		return nil, errors.Join(err, segment.Close())
	}
	return segment, nil
}

// checkUser returns an error if the peer process has another effective user ID.
func checkUser(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if err := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); err != nil {
		return err
	}
	if err == nil && int(peer.Uid) != os.Geteuid() {
		err = fmt.Errorf("process %d belongs to user %d: %w", peer.Pid, peer.Uid, os.ErrPermission)
	}
	return err
}

func (l *link) listen() {
	handshakes := make(chan struct{}, maxHandshakes)
	for {
		conn, err := accept.Next(l.listener.AcceptUnix, l.hca.Logger)
		if err != nil {
			return
		}
		handshakes <- struct{}{}
		l.tasks.Go(func() {
			defer func() { <-handshakes }()
			err := l.accept(conn)
			if err == nil {
				return
			}
			if err = errors.Join(err, conn.Close()); l.ctx.Err() == nil { // Rejections by a closing port are not logged.
				l.hca.Logger.Warn("shm: rejected a peer", "error", err)
			}
		})
	}
}

func (l *link) accept(conn *net.UnixConn) error {
	if err := checkUser(conn); err != nil {
		return err
	}
	ch := &channel{conn: conn}
	lid, segment, err := l.receiveHello(ch)
	if err != nil {
		return err
	}

	l.hca.Lock()
	defer l.hca.Unlock()
	switch {
	case l.ctx.Err() != nil:
		return errors.Join(hw.ErrClosed, segment.Close())
	case len(l.sessions) >= maxPeers:
		return errors.Join(errTooManyPeers, segment.Close())
	}
	l.addSession(newSession(l, lid, ch, segment, false))
	return nil
}

func (l *link) receiveHello(ch *channel) (hw.LID, *mmap.Segment, error) {
	ctx, cancel := context.WithTimeout(l.ctx, helloTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, ch.close)()

	m, fd, err := ch.receive(func() {})
	if errors.Is(err, errVersion) {
		// Any message carries our version, so that the peer can name the cause too.
		return 0, nil, errors.Join(err, ch.send(message{Kind: versionMismatch}, nil))
	}
	if err != nil {
		return 0, nil, err
	}
	defer fd.close()
	if m.Kind != hello {
		return 0, nil, newProtocolError("the first control message has kind %d, expected hello (%d)", m.Kind, hello)
	}
	if checkLID(m.LID) != nil {
		return 0, nil, newProtocolError("the hello has LID %#x, expected 0x1 to %#x", m.LID, lastLID)
	}
	if fd == noDescriptor {
		return 0, nil, fmt.Errorf("receive the session's memory: %w", unix.EMFILE)
	}
	segment, err := mmap.MapSegment(int(fd), sessionSize, mmap.Writable)
	return m.LID, segment, err
}
