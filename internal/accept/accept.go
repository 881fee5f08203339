// Package accept accepts connections from a listener, and retries after transient errors.
package accept

import (
	"errors"
	"log/slog"
	"syscall"
	"time"
)

const retryDelay = 10 * time.Millisecond

// Next calls accept until it returns a connection or a permanent error. During a shortage
// of descriptors or memory it retries, while clients stay in the backlog, and logs the
// first error.
func Next[Conn any](accept func() (Conn, error), logger *slog.Logger) (Conn, error) {
	for logged := false; ; logged = true {
		conn, err := accept()
		if !isTransient(err) {
			return conn, err
		}
		if !logged {
			logger.Warn("cannot accept connections for now", "error", err)
		}
		time.Sleep(retryDelay)
	}
}

// isTransient reports whether err is an accept(2) error that leaves the listening socket
// usable. Linux also reports a new connection's network errors through accept.
func isTransient(err error) bool {
	errno, ok := errors.AsType[syscall.Errno](err)
	return ok && errno != syscall.EBADF && errno != syscall.EINVAL && errno != syscall.ENOTSOCK
}
