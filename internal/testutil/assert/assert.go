// Package assert provides the assertions and waits that dpeng's tests share. Each calls
// Fatal on failure, so call them from the test's own goroutine.
package assert

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Timeout bounds every wait. It detects a hang, and is not a performance limit.
const Timeout = 30 * time.Second

// OK fails the test on an error.
func OK(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Must is OK for a call that also returns a value: assert.Must(f())(t).
func Must[T any](v T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		OK(tb, err)
		return v
	}
}

// Err drops the value of a call that also returns an error.
func Err[T any](_ T, err error) error { return err }

// Equal fails the test unless actual is deeply equal to expected.
func Equal[T any](tb testing.TB, description string, actual, expected T) {
	tb.Helper()
	if !reflect.DeepEqual(actual, expected) {
		tb.Fatalf("%s:\n  actual %+v\nexpected %+v", description, actual, expected)
	}
}

// Error fails the test unless err matches target and its text contains cause.
func Error(tb testing.TB, err, target error, cause string) {
	tb.Helper()
	if !errors.Is(err, target) || !strings.Contains(err.Error(), cause) {
		tb.Fatalf("error is %v, expected %q containing %q", err, target, cause)
	}
}

// Contains fails the test unless text contains each of the parts.
func Contains(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			tb.Fatalf("expected %q in:\n%s", part, text)
		}
	}
}

// WaitUntil waits until done returns true. It does not allocate.
func WaitUntil(tb testing.TB, description string, done func() bool) {
	for start, attempt := time.Now(), 0; !done(); attempt++ {
		switch {
		case attempt < 100:
			runtime.Gosched()
		case time.Since(start) < Timeout:
			time.Sleep(100 * time.Microsecond)
		default:
			tb.Helper()
			tb.Fatalf("timed out waiting for %s", description)
		}
	}
}

// Receive waits for a value from c, or for c to be closed.
func Receive[T any](tb testing.TB, description string, c <-chan T) (v T) {
	tb.Helper()
	select {
	case v = <-c:
	case <-time.After(Timeout):
		tb.Fatalf("timed out waiting for %s", description)
	}
	return v
}

// Context returns a context that ends with the test, or after Timeout.
func Context(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), Timeout)
	tb.Cleanup(cancel)
	return ctx
}

// RandomBytes returns n pseudo-random bytes that depend only on seed.
func RandomBytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // It cannot fail.
	return b
}

// SkipUnless skips the test unless the described prerequisite isAvailable. With CI=true it
// fails the test instead.
func SkipUnless(tb testing.TB, description string, isAvailable bool) {
	tb.Helper()
	switch {
	case isAvailable:
	case os.Getenv("CI") == "true":
		tb.Fatalf("this test needs %s, and may not be skipped in CI", description)
	default:
		tb.Skipf("this test needs %s", description)
	}
}

// SetResourceLimit lowers a resource limit of a process, until restore is called.
func SetResourceLimit(tb testing.TB, pid, resource int, limit uint64) (restore func()) {
	tb.Helper()
	var old unix.Rlimit
	OK(tb, unix.Prlimit(pid, resource, nil, &old))
	OK(tb, unix.Prlimit(pid, resource, &unix.Rlimit{Cur: limit, Max: old.Max}, nil))
	return func() { OK(tb, unix.Prlimit(pid, resource, &old, nil)) }
}
