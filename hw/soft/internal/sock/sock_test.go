package sock

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestControlMatchesKernelLayout(t *testing.T) {
	c := Control(nil).Append(1<<16|2, []byte{3, 4}).Append(5<<16|6, []byte("12345678"))
	for _, expected := range assert.Must(unix.ParseSocketControlMessage(c))(t) {
		kind, data, rest := c.Next()
		assert.Equal(t, "message", []any{kind, data}, []any{ControlType(expected.Header.Level<<16 | expected.Header.Type), expected.Data})
		c = rest
	}
	assert.Equal(t, "bytes left", len(c), 0)
}

func TestFrameCapacityFitsInReceiveBuffer(t *testing.T) {
	fd := assert.Must(Open(unix.AF_INET, unix.SOCK_DGRAM, Option{unix.SOL_SOCKET, unix.SO_RCVBUF, int(DefaultBufferSize)}))(t)
	defer fd.Close()
	loopback := netip.MustParseAddr("127.0.0.1")
	assert.OK(t, fd.Bind(AddrOf(netip.AddrPortFrom(loopback, 0), 0)))
	self := netip.AddrPortFrom(loopback, uint16(assert.Must(unix.Getsockname(int(fd)))(t).(*unix.SockaddrInet4).Port))
	to, in := AddrOf(self, 0), NewReceiveBatch(8, 8192)

	const headers = 14 + 20 + 8
	for size := 256; size <= 4096; size *= 2 {
		frames := fd.ReceiveBufferSize().FrameCapacity(headers + size)
		out := NewSendBatch(frames)
		for i := range frames {
			out.Set(i, make([]byte, size), &to, nil)
		}
		sent, _, _ := out.Send(fd, 0, frames)
		assert.Equal(t, "sent", sent, frames)
		assert.WaitUntil(t, "every frame", func() bool {
			in.Receive(fd, func(data []byte, from *Addr, _ Control) {
				assert.Equal(t, "size and source", []any{len(data), from.AddrPort()}, []any{size, self})
				frames--
			})
			return frames == 0
		})
	}
}
