package sock

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A Set is the sockets of one port, which are polled and waited for together. It is not
// safe for concurrent use.
//
// The sockets are registered with an epoll instance, whose interest in them is enabled
// only between Sleep and the next packet. Go's netpoller watches only that instance.
type Set struct {
	fds         []unix.PollFd
	members     []member // parallel to fds
	checkErrors bool     // an error queue may have entries

	epollFD int
	epoll   *os.File
	armed   bool
	wake    func()
	done    chan struct{}
}

type member struct {
	batch               ReceiveBatch
	handle, handleError Handler
}

// NewSet returns an empty set. It calls wake, from any goroutine, to end a Sleep.
func NewSet(wake func()) (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("epoll: %w", err)
	}
	err = unix.SetNonblock(fd, true) // os.NewFile then registers fd with the netpoller.
	s := &Set{epollFD: fd, epoll: os.NewFile(uintptr(fd), "epoll"), wake: wake, done: make(chan struct{})}
	conn, connErr := s.epoll.SyscallConn()
	if err = errors.Join(err, connErr); err != nil {
		return nil, errors.Join(fmt.Errorf("epoll: %w", err), s.epoll.Close())
	}
	go func() {
		defer close(s.done)
		_ = conn.Read(s.relayEvents) // It returns after Close.
	}()
	return s, nil
}

// relayEvents consumes the pending epoll events and calls wake. It returns false, so that
// the netpoller waits for more.
func (s *Set) relayEvents(epoll uintptr) (done bool) {
	var events [8]unix.EpollEvent
	for {
		n, err := unix.EpollWait(int(epoll), events[:], 0)
		if n > 0 {
			s.wake()
		}
		if n < len(events) && !errors.Is(err, unix.EINTR) {
			return false
		}
	}
}

// Add takes ownership of fd, even if it fails. Receive reads fd into batch, and passes its
// messages to handle. If handleError is not nil, it gets the entries of the error queue.
// A handler may call Add, but not Remove.
func (s *Set) Add(fd FD, batch ReceiveBatch, handle, handleError Handler) error {
	if err := s.controlEpoll(unix.EPOLL_CTL_ADD, int32(fd)); err != nil {
		fd.Close()
		return fmt.Errorf("epoll: %w", err)
	}
	s.fds = append(s.fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	s.members = append(s.members, member{batch, handle, handleError})
	return nil
}

// Remove removes fd from the set and closes it.
func (s *Set) Remove(fd FD) {
	i := slices.IndexFunc(s.fds, func(p unix.PollFd) bool { return p.Fd == int32(fd) })
	s.fds, s.members = slices.Delete(s.fds, i, i+1), slices.Delete(s.members, i, i+1)
	_ = s.controlEpoll(unix.EPOLL_CTL_DEL, int32(fd)) // Closing is not enough while a forked child has a copy.
	fd.Close()
}

// ScheduleErrorCheck makes the next Receive read the error queues.
func (s *Set) ScheduleErrorCheck() { s.checkErrors = true }

// Receive reads a batch from each readable socket, and reports whether it found a message
// or an error. If there is neither, it makes one system call.
func (s *Set) Receive() (received bool) {
	if len(s.fds) == 1 && !s.checkErrors {
		var interrupted bool
		m := &s.members[0]
		if received, interrupted = m.batch.Receive(FD(s.fds[0].Fd), m.handle); interrupted {
			received, s.checkErrors = true, true
		}
	} else if s.checkErrors = false; poll(s.fds) {
		received = s.receivePolled()
	}
	if received && s.armed {
		// If the caller always read each packet before epoll reported it, the one-shot
		// event would stay armed, and the kernel would wake the netpoller for every packet.
		s.setArmed(false)
		s.wake()
	}
	return received
}

// receivePolled reads the sockets for which poll has set Revents.
func (s *Set) receivePolled() (received bool) {
	for i, p := range s.fds {
		if p.Revents == 0 {
			continue
		}
		m, hasError := s.members[i], p.Revents&unix.POLLERR != 0
		if hasError && m.handleError != nil {
			m.batch.ReceiveErrors(FD(p.Fd), m.handleError)
		}
		// This also clears a pending error that has no entry in the error queue.
		hasData, interrupted := m.batch.Receive(FD(p.Fd), m.handle)
		s.checkErrors = s.checkErrors || hasError || interrupted
		received = received || hasData || hasError || interrupted
	}
	return received
}

// Sleep arranges for one call of wake when a socket has a message or an error. It
// returns false if one has already.
func (s *Set) Sleep() bool {
	if poll(s.fds) {
		s.checkErrors = s.checkErrors || slices.ContainsFunc(s.fds, func(p unix.PollFd) bool { return p.Revents&unix.POLLERR != 0 })
		return false
	}
	s.setArmed(true)
	return true
}

func (s *Set) setArmed(on bool) {
	s.armed = on
	for _, p := range s.fds {
		_ = s.controlEpoll(unix.EPOLL_CTL_MOD, p.Fd) // EPOLL_CTL_MOD cannot fail for a registered descriptor.
	}
}

func (s *Set) controlEpoll(op int, fd int32) error {
	event := unix.EpollEvent{Events: unix.EPOLLONESHOT}
	if s.armed {
		event.Events |= unix.EPOLLIN
	}
	return unix.EpollCtl(s.epollFD, op, int(fd), &event)
}

// Close closes every socket. No call of wake follows.
func (s *Set) Close() {
	_ = s.epoll.Close()
	<-s.done
	for _, p := range s.fds {
		FD(p.Fd).Close()
	}
	s.fds, s.members = nil, nil
}
