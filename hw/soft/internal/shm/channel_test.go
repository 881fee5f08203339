package shm

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func newChannels(t *testing.T) (near, far *channel) {
	t.Helper()
	var channels [2]*channel
	for i, fd := range assert.Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))(t) {
		file := os.NewFile(uintptr(fd), "socket")
		channels[i] = &channel{conn: assert.Must(net.FileConn(file))(t).(*net.UnixConn)}
		t.Cleanup(channels[i].close)
		assert.OK(t, errors.Join(file.Close(), channels[i].conn.SetDeadline(time.Now().Add(assert.Timeout))))
	}
	return channels[0], channels[1]
}

func TestReceiveReturnsLastMessageAfterECONNRESET(t *testing.T) {
	near, far := newChannels(t)
	assert.OK(t, errors.Join(near.send(message{Kind: withdraw}, nil), far.send(message{Kind: versionMismatch}, nil)))
	far.close() // with a datagram unread
	m, _, err := near.receive(func() {})
	assert.OK(t, err)
	assert.Equal(t, "the message", m.Kind, versionMismatch)
	_, _, err = near.receive(func() {})
	assert.Error(t, err, io.EOF, "")
}

// runUnprivileged runs f on a thread that has no capabilities. The thread exits when f
// returns.
func runUnprivileged(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return result
}

func TestOfferWaitsWhileTooManyDescriptorsAreInFlight(t *testing.T) {
	const limit = 200
	near, far := newChannels(t)
	toStopped, stopped := newChannels(t)
	file := assert.Must(os.Open(os.DevNull))(t)
	defer func() { assert.OK(t, file.Close()) }()
	_, _, err := toStopped.conn.WriteMsgUnix(oneByte, unix.UnixRights(slices.Repeat([]int{int(file.Fd())}, limit+1)...), nil)
	assert.OK(t, err)
	var original unix.Rlimit
	assert.OK(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &original))
	assert.OK(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: original.Max}))
	defer func() { assert.OK(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &original)) }()

	helloResult := runUnprivileged(func() error { return toStopped.send(message{Kind: hello}, file) })
	assert.Error(t, assert.Receive(t, "the hello", helloResult), unix.ETOOMANYREFS, "ulimit -n")

	offerResult := runUnprivileged(func() error { return near.send(message{Kind: offer}, file) })
	assert.Must(far.conn.Read(far.buf[:]))(t)
	assert.OK(t, far.conn.SetReadDeadline(time.Now().Add(3*descriptorRetryInterval)))
	assert.Error(t, assert.Err(far.receiveDescriptor(func() {})), os.ErrDeadlineExceeded, "")

	stopped.close()
	assert.OK(t, errors.Join(assert.Receive(t, "the offer", offerResult), far.conn.SetReadDeadline(time.Time{})))
	fd := assert.Must(far.receiveDescriptor(func() {}))(t)
	defer fd.close()
	assert.Equal(t, "a descriptor came", fd != noDescriptor, true)
}
