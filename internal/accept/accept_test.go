package accept_test

import (
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/internal/accept"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestNextRetriesOnlyTransientErrors(t *testing.T) {
	for _, last := range []error{nil, net.ErrClosed, os.ErrDeadlineExceeded, syscall.EINVAL} {
		var log assert.Log
		script := []error{&net.OpError{Op: "accept", Err: os.NewSyscallError("accept4", syscall.EMFILE)}, syscall.ENOBUFS, syscall.EPROTO, last}
		calls := 0
		_, err := accept.Next(func() (net.Conn, error) {
			calls++
			return nil, script[calls-1]
		}, log.Logger())
		assert.Equal(t, "the outcome", err, last)
		assert.Equal(t, "the first error is logged", log.HasLine("too many open files"), true)
		assert.Equal(t, "a later one is", log.HasLine(syscall.ENOBUFS.Error()), false)
	}
}
