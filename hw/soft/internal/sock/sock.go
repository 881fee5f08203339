// Package sock sends and receives batches of datagrams on raw, non-blocking sockets.
//
// A [SendBatch] or [ReceiveBatch] is one sendmmsg or recvmmsg call, and a [Set] polls a
// port's sockets and waits for them. The sockets are not registered with Go's netpoller,
// which would wake a thread for every packet. The data path does not allocate, and makes
// raw system calls without notifying the scheduler, since none of them can block.
package sock

import (
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"
)

// An FD is a socket's descriptor.
type FD int

// An Option is an integer socket option.
type Option struct{ Level, Name, Value int }

// requestedBufferSize is each socket's SO_RCVBUF and SO_SNDBUF. The kernel limits them to
// net.core.rmem_max and wmem_max.
const requestedBufferSize = 4 << 20

// Open returns a socket with large buffers and the given options.
func Open(family, kind int, options ...Option) (FD, error) {
	raw, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("socket: %w", err)
	}
	fd := FD(raw)
	buffers := []Option{{unix.SOL_SOCKET, unix.SO_RCVBUF, requestedBufferSize}, {unix.SOL_SOCKET, unix.SO_SNDBUF, requestedBufferSize}}
	for _, o := range append(buffers, options...) {
		if err := fd.SetOption(o); err != nil {
			fd.Close()
			return -1, err
		}
	}
	return fd, nil
}

// SetOption calls setsockopt.
func (fd FD) SetOption(o Option) error {
	if err := unix.SetsockoptInt(int(fd), o.Level, o.Name, o.Value); err != nil {
		return fmt.Errorf("socket option %d of level %d: %w", o.Name, o.Level, err)
	}
	return nil
}

// Close closes the socket. The descriptor is released even if close fails.
func (fd FD) Close() { _ = unix.Close(int(fd)) }

// A BufferSize is the size of a socket's receive buffer, as the kernel accounts it.
type BufferSize int

// DefaultBufferSize is Linux's default receive buffer size.
const DefaultBufferSize BufferSize = 208 << 10

// ReceiveBufferSize returns the socket's effective SO_RCVBUF.
func (fd FD) ReceiveBufferSize() BufferSize {
	size, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return DefaultBufferSize
	}
	return BufferSize(size)
}

// FrameCapacity returns a lower bound on how many frames of size bytes fit in the buffer.
//
// Each frame is charged its truesize: the sk_buff, plus an allocation that includes
// headroom and the skb_shared_info and is rounded up to a power of two. UDP defers the
// release of memory that has been read, by up to a quarter of the buffer.
func (b BufferSize) FrameCapacity(size int) int {
	const skBuff, headroom, sharedInfo = 256, 64, 320
	truesize := skBuff + 1<<bits.Len(uint(headroom+size+sharedInfo-1))
	return max(1, int(b)*3/4/truesize)
}
