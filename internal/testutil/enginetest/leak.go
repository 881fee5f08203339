package enginetest

import (
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

// Main runs a package's tests and exits. If they pass, it fails when they leave a
// goroutine behind, or when any goroutine is blocked for ever.
//
// Both checks are needed. goleak finds the goroutines that sleep, poll, wait in a system
// call or block on a reachable object, which the runtime's profile omits. But goleak must
// ignore those that exist before the tests, such as the default pool of package ants.
func Main(m *testing.M) {
	preexisting := goleak.IgnoreCurrent()
	status := m.Run()
	if status == 0 {
		if err := errors.Join(goleak.Find(preexisting), checkGoroutineLeakProfile()); err != nil {
			fmt.Fprintln(os.Stderr, "goroutine leak:", err)
			status = 1
		}
	}
	os.Exit(status)
}

// checkGoroutineLeakProfile returns an error with the stacks of the goroutines that are
// blocked on a channel or lock which no runnable goroutine can reach.
func checkGoroutineLeakProfile() error {
	var stacks strings.Builder
	profile := pprof.Lookup("goroutineleak")
	if err := profile.WriteTo(&stacks, 1); err != nil { // This runs the detection that Count reports.
		return err
	}
	if count := profile.Count(); count > 0 {
		return fmt.Errorf("%d goroutines are blocked for ever:\n%s", count, &stacks)
	}
	return nil
}
