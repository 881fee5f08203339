package porttest

import (
	"encoding/binary"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// A Tap reads and writes the frames of an interface, independently of any port.
type Tap struct {
	tb   testing.TB
	file *os.File
}

// NewTap opens a tap until the test ends.
func NewTap(tb testing.TB, end netlab.Interface) *Tap {
	tb.Helper()
	var fd int
	end.Do(func() {
		fd = assert.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))(tb)
	})
	t := &Tap{tb, os.NewFile(uintptr(fd), "tap")}
	tb.Cleanup(func() { assert.OK(tb, t.file.Close()) })
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	assert.OK(tb, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20))
	assert.OK(tb, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: end.Link(end.Name).Attrs().Index}))
	assert.OK(tb, t.file.SetDeadline(time.Now().Add(assert.Timeout)))
	return t
}

// ReadFrame waits for a RoCE frame. The kernel has stripped its VLAN tag.
func (t *Tap) ReadFrame() (f Frame) {
	t.tb.Helper()
	for b := make([]byte, 1<<16); f.Framing == 0; {
		crcs, _ := f.Parse(hw.Ethernet, b[:assert.Must(t.file.Read(b))(t.tb)]) // Most frames are not RoCE.
		f.ICRC = crcs.ICRC
	}
	return f
}

// Write sends frames.
func (t *Tap) Write(frames ...[]byte) {
	t.tb.Helper()
	for _, frame := range frames {
		assert.Must(t.file.Write(frame))(t.tb)
	}
}

// EncodeFrame returns the bytes of a frame.
func EncodeFrame(tb testing.TB, f wire.Frame) []byte {
	tb.Helper()
	b := make([]byte, f.Size())
	assert.Must(f.Put(b))(tb)
	return b
}

// MACOf returns the MAC of an interface.
func MACOf(end netlab.Interface) hw.MAC { return hw.MAC(end.Link(end.Name).Attrs().HardwareAddr) }
