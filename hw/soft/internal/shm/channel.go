package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
)

// version covers everything that two processes share: the control messages, the session's
// segment, the packets in its rings and the layout of a region's segment.
const version = 2

var (
	errProtocol   = errors.New("shm protocol violation by the peer")
	errPeerExited = errors.New("its process exited or closed its device")
	errNoSuchQP   = errors.New("its QP no longer exists")
	errNoSuchPort = errors.New("no port has its LID")
	errVersion    = errors.New("the peer runs an incompatible dpeng")
)

// newProtocolError returns an errProtocol with the offending field and value.
func newProtocolError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errProtocol, fmt.Sprintf(format, args...))
}

// A message is one control datagram on a session's socket. Version is the first field in
// every protocol version. A datagram of one byte is not a message: it is a wake-up, or it
// carries the descriptor of the preceding message.
type message struct {
	Version uint32
	Kind    messageKind
	Access  hw.Access
	LID     hw.LID
	Key     hw.Key
	PD      uint32
	Base    uint64
	Size    uint64
}

const messageSize = 32

type messageKind uint8

const (
	hello           messageKind = 1 + iota // LID, and the session's segment
	versionMismatch                        // only Version, in reply to an incompatible hello
	offer                                  // Key, PD, Base, Size and Access of a region, and its segment
	mapped                                 // Key of an offered region that the sender has mapped
	withdraw                               // Key of an offered region to unmap
)

// A descriptor is a file descriptor received from the peer, or noDescriptor.
type descriptor int

const noDescriptor descriptor = -1

func (d descriptor) close() {
	if d != noDescriptor {
		_ = unix.Close(int(d)) // Nothing was written through it.
	}
}

// A channel is a session's control socket.
type channel struct {
	conn *net.UnixConn
	buf  [messageSize + 1]byte
}

var oneByte = []byte{0}

// send writes m, and the descriptor of file unless that is nil. It writes
// nothing if file has been closed.
func (c *channel) send(m message, file *os.File) error {
	m.Version = version
	encoded, err := binary.Append(nil, binary.LittleEndian, m)
	if err != nil {
		return err
	}
	if file == nil {
		_, err = c.conn.Write(encoded)
		return err
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	_ = raw.Control(func(fd uintptr) { // It fails only if file is closed.
		if _, err = c.conn.Write(encoded); err == nil {
			err = c.sendDescriptor(int(fd), m.Kind == offer) // A hello is sent under the HCA's lock.
		}
	})
	return err
}

const descriptorRetryInterval = 10 * time.Millisecond

// sendDescriptor sends fd. Linux counts the unread descriptors in all of the user's sockets
// against the sender's RLIMIT_NOFILE. If that limit is reached and wait is true,
// sendDescriptor retries until other processes have read theirs.
func (c *channel) sendDescriptor(fd int, wait bool) error {
	for {
		_, _, err := c.conn.WriteMsgUnix(oneByte, unix.UnixRights(fd), nil)
		if !errors.Is(err, unix.ETOOMANYREFS) {
			return err
		}
		if !wait {
			return fmt.Errorf("%w: too many descriptors wait for processes of this user: resume those that are stopped, or raise ulimit -n", err)
		}
		time.Sleep(descriptorRetryInterval)
	}
}

// newWakeFunc returns a function that sends a wake-up without blocking or allocating. If
// the socket buffer is full, the unread datagrams already wake the peer.
func (c *channel) newWakeFunc() func() {
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return func() {}
	}
	send := func(fd uintptr) { _ = unix.Send(int(fd), oneByte, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) }
	return func() { _ = raw.Control(send) }
}

// receive waits for the next message, and calls wake for each datagram that arrives. fd is
// noDescriptor if the message has none or this process is at its descriptor limit.
func (c *channel) receive(wake func()) (m message, fd descriptor, err error) {
	n := 1
	for n == 1 {
		// If the peer closed with unread datagrams, Linux returns ECONNRESET once, before
		// the peer's last datagrams.
		if n, err = c.conn.Read(c.buf[:]); errors.Is(err, unix.ECONNRESET) {
			n, err = c.conn.Read(c.buf[:])
		}
		if err != nil {
			return m, noDescriptor, err
		}
		wake()
	}
	if m, err = parseMessage(c.buf[:n]); err != nil || m.Kind != hello && m.Kind != offer {
		return m, noDescriptor, err
	}
	fd, err = c.receiveDescriptor(wake)
	return m, fd, err
}

func parseMessage(b []byte) (m message, err error) {
	if len(b) >= 4 && binary.LittleEndian.Uint32(b) != version {
		return m, fmt.Errorf("%w: its shm version is %d, ours is %d", errVersion, binary.LittleEndian.Uint32(b), version)
	}
	if len(b) != messageSize {
		return m, newProtocolError("a control message has %d bytes, expected %d", len(b), messageSize)
	}
	_, err = binary.Decode(b, binary.LittleEndian, &m)
	return m, err
}

func (c *channel) receiveDescriptor(wake func()) (descriptor, error) {
	// oob has space for one descriptor, so the kernel closes any others.
	oob := make([]byte, unix.CmsgLen(4))
	for {
		n, oobLen, flags, _, err := c.conn.ReadMsgUnix(c.buf[:], oob)
		if err != nil {
			return noDescriptor, err
		}
		wake()
		if oobLen > 0 {
			header, data, _, err := unix.ParseOneSocketControlMessage(oob[:oobLen])
			if err != nil || header.Type != unix.SCM_RIGHTS || len(data) != 4 {
				return noDescriptor, newProtocolError("ancillary data has type %d and %d bytes, expected SCM_RIGHTS with one descriptor", header.Type, len(data))
			}
			return descriptor(binary.NativeEndian.Uint32(data)), nil
		}
		if flags&unix.MSG_CTRUNC != 0 {
			return noDescriptor, nil
		}
		if n != 1 {
			return noDescriptor, newProtocolError("a datagram of %d bytes follows a hello or offer, expected its descriptor", n)
		}
	}
}

func (c *channel) close() { _ = c.conn.Close() } // No output is buffered.
