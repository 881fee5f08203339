// Package spin supports busy-polling: a [Yielder] shares the core between polls, and a
// [Mutex] is a spin lock.
package spin

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// slowYieldThreshold is longer than a polling peer holds the core, and shorter than the
	// kernel's time slice for a CPU-bound process.
	slowYieldThreshold = 500 * time.Microsecond
	// backoffFactor limits the time lost to slow yields to a few percent.
	backoffFactor   = 32
	callsPerGosched = 32
	maxBackoff      = time.Second
)

// A Yielder yields the core between polls. The zero value is ready for one goroutine.
type Yielder struct {
	calls          int // since the last Reset
	skipYieldUntil time.Time
}

// Reset tells the Yielder that polling has found work.
func (y *Yielder) Reset() { y.calls = 0 }

// ResetBackoff makes the next Yield call sched_yield, however long the last call lasted.
func (y *Yielder) ResetBackoff() { y.skipYieldUntil = time.Time{} }

// Yield lets other goroutines and processes run, because the peer may need this core. A
// CPU-bound process keeps the core for milliseconds, so after a slow sched_yield the
// Yielder skips that call for backoffFactor times its duration.
func (y *Yielder) Yield() {
	// Gosched wakes an idle thread to look for work, which may occupy the peer's core. With
	// GOMAXPROCS > 1 other goroutines can run elsewhere, so it is called rarely.
	if y.calls++; y.calls%callsPerGosched == 0 || runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
	}
	start := time.Now()
	if start.Before(y.skipYieldUntil) {
		return
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // It cannot fail.
	if elapsed := time.Since(start); elapsed > slowYieldThreshold {
		y.skipYieldUntil = start.Add(min(backoffFactor*elapsed, maxBackoff))
	}
}
