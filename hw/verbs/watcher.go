//go:build verbs && cgo

package verbs

import (
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A watcher waits in Go's netpoller for an rdma-core descriptor to become readable.
type watcher struct {
	file    *os.File
	conn    syscall.RawConn
	drain   func(uintptr)
	running sync.WaitGroup
}

// startWatcher makes fd non-blocking, and calls drain each time fd becomes readable. drain
// must read until EAGAIN. The caller keeps ownership of fd.
func startWatcher(fd int, drain func()) (*watcher, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	duplicateFD, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	w := &watcher{file: os.NewFile(uintptr(duplicateFD), "rdma events"), drain: func(uintptr) { drain() }}
	w.conn, _ = w.file.SyscallConn() // It fails only for a nil file.
	w.running.Go(func() {
		// Read returns on stop, or on device removal, which watchForLoss also detects.
		_ = w.conn.Read(func(uintptr) bool {
			drain()
			return false
		})
	})
	return w, nil
}

// drainNow calls drain on the caller's goroutine, possibly concurrently with the watcher. It
// does nothing after stop.
func (w *watcher) drainNow() { _ = w.conn.Control(w.drain) }

// stop waits until drain has returned for the last time. w may be nil.
func (w *watcher) stop() {
	if w != nil {
		_ = w.file.Close() // Only a second call fails.
		w.running.Wait()
	}
}
