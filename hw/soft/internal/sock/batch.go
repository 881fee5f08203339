package sock

import "golang.org/x/sys/unix"

// A SendBatch holds the messages of one sendmmsg call. It references their data
// without copying.
type SendBatch struct{ headers []mmsghdr }

// NewSendBatch returns a batch of count messages.
func NewSendBatch(count int) SendBatch { return SendBatch{newHeaders(count)} }

// Set sets message i. to is nil on a socket that needs no address.
func (b SendBatch) Set(i int, data []byte, to *Addr, control Control) {
	b.headers[i].set(data, to, control)
}

// maxSendAttempts bounds the attempts for a message whose error may be a pending one.
const maxSendAttempts = 3

// Send sends the messages from index i up to end, and returns the index of the first
// that was not sent. If that is not end, errno is its error.
//
// An ICMP error is stored in the socket, and fails the next system call, whatever its
// destination. Send then tries again. It sets interrupted after any failure: the stored
// error is then cleared, but the error queue may have entries.
func (b SendBatch) Send(fd FD, i, end int) (next int, errno unix.Errno, interrupted bool) {
	for attempts := 0; i < end; interrupted = true {
		// sendmmsg discards the error of any message but the first.
		n, errno := mmsg(unix.SYS_SENDMMSG, fd, b.headers[i:end], 0)
		if i += n; i == end {
			break
		}
		if errno == 0 {
			attempts = 0
		} else if attempts++; attempts == maxSendAttempts || !mayBePending(errno) {
			return i, errno, true
		}
	}
	return i, 0, interrupted
}

// mayBePending reports whether the kernel stores errno in a socket, after an ICMP error
// or, in a packet socket, after the interface went down.
func mayBePending(errno unix.Errno) bool {
	switch errno {
	case unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENETDOWN, unix.ENONET,
		unix.EMSGSIZE, unix.EACCES, unix.EPROTO, unix.ENOPROTOOPT, unix.EOPNOTSUPP:
		return true
	default:
		return false
	}
}

// A ReceiveBatch holds the buffers of one recvmmsg call.
type ReceiveBatch struct {
	headers []mmsghdr
	slots   []slot
}

type slot struct {
	data    []byte
	from    Addr
	control [192]byte
}

// NewReceiveBatch returns a batch of count messages. Longer messages are truncated to
// size bytes.
func NewReceiveBatch(count, size int) ReceiveBatch {
	b, buffer := ReceiveBatch{newHeaders(count), make([]slot, count)}, make([]byte, count*size)
	for i := range b.slots {
		s := &b.slots[i]
		s.data = buffer[i*size:][:size]
		b.headers[i].set(s.data, &s.from, s.control[:])
	}
	return b
}

// A Handler processes one message. Its arguments are valid until it returns.
type Handler func(data []byte, from *Addr, control Control)

// Receive passes at most one batch of queued messages to handle, and reports whether there
// were any. It sets interrupted if the socket had a pending error, which is then cleared.
func (b ReceiveBatch) Receive(fd FD, handle Handler) (received, interrupted bool) {
	n, errno := mmsg(unix.SYS_RECVMMSG, fd, b.headers, 0)
	b.dispatch(n, handle)
	return n > 0, errno != 0 && errno != unix.EAGAIN
}

// ReceiveErrors is Receive for the socket's error queue. data is the payload of the
// datagram that caused the error, and from is its destination.
func (b ReceiveBatch) ReceiveErrors(fd FD, handle Handler) {
	n, _ := mmsg(unix.SYS_RECVMMSG, fd, b.headers, unix.MSG_ERRQUEUE) // It fails only if the queue is empty.
	b.dispatch(n, handle)
}

func (b ReceiveBatch) dispatch(count int, handle Handler) {
	for i := range count {
		h, s := &b.headers[i], &b.slots[i]
		control := s.control[:h.Controllen]
		h.Namelen, h.Controllen = uint32(len(s.from)), uint64(len(s.control))
		handle(s.data[:h.n], &s.from, control)
	}
}
