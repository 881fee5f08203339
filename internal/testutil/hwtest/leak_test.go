package hwtest

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// recorder is a testing.TB that records cleanups and failures.
type recorder struct {
	testing.TB
	cleanups []func()
	failures string
}

func (r *recorder) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

func (r *recorder) Errorf(format string, args ...any) { r.failures += fmt.Sprintf(format, args...) }

func (r *recorder) finish() string {
	for _, f := range r.cleanups {
		f()
	}
	return r.failures
}

func TestCheckLeaks(t *testing.T) {
	for kind, acquire := range map[string]func(*testing.T) (release func() error){
		"descriptors": func(t *testing.T) func() error {
			f, err := os.Open(os.DevNull)
			must(t, err)
			return f.Close
		},
		"mappings": func(t *testing.T) func() error {
			fd, err := unix.MemfdCreate("dpeng-test", unix.MFD_CLOEXEC)
			must(t, err)
			mem, err := unix.Mmap(fd, 0, os.Getpagesize(), unix.PROT_NONE, unix.MAP_SHARED)
			must(t, err)
			must(t, unix.Close(fd))
			return func() error { return unix.Munmap(mem) }
		},
	} {
		t.Run(kind, func(t *testing.T) {
			r := &recorder{TB: t}
			CheckLeaks(r)
			must(t, acquire(t)())
			if actual := r.finish(); actual != "" {
				t.Errorf("after a release: %s", actual)
			}

			r = &recorder{TB: t}
			CheckLeaks(r)
			release := acquire(t)
			if actual, expected := r.finish(), "leaked "+kind+": 1"; !strings.HasPrefix(actual, expected) {
				t.Errorf("without a release: actual %q, expected %q", actual, expected)
			}
			must(t, release())
		})
	}
}
