package sock

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// newHeaders returns n headers with one iovec each.
func newHeaders(n int) []mmsghdr {
	headers, iovecs := make([]mmsghdr, n), make([]unix.Iovec, n)
	for i := range headers {
		headers[i].Iov, headers[i].Iovlen = &iovecs[i], 1
	}
	return headers
}

func (h *mmsghdr) set(data []byte, addr *Addr, control Control) {
	h.Iov.Base, h.Iov.Len = unsafe.SliceData(data), uint64(len(data))
	h.Control, h.Controllen = unsafe.SliceData(control), uint64(len(control))
	h.Name, h.Namelen = nil, 0
	if addr != nil {
		h.Name, h.Namelen = &addr[0], uint32(len(addr))
	}
}

func mmsg(call uintptr, fd FD, headers []mmsghdr, flags uintptr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&headers[0])), uintptr(len(headers)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// poll sets the Revents of fds without blocking, and reports whether any is nonzero.
func poll(fds []unix.PollFd) bool {
	var now unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(unsafe.SliceData(fds))), uintptr(len(fds)), uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno == 0 && n > 0
}

// Bind binds the socket to a.
func (fd FD) Bind(a Addr) error {
	if _, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&a)), uintptr(len(a))); errno != 0 {
		return errno
	}
	return nil
}
