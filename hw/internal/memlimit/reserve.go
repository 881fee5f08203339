// Package memlimit rejects an allocation that would invoke the kernel's OOM killer.
//
// Registration faults in every page, and a page fault that exceeds the host's memory or a
// cgroup's limit kills a process instead of returning an error. A device therefore
// reserves the bytes first, faults them in, and then releases the reservation, by which
// time the kernel's own counters include the pages. Swap space does not count as available.
package memlimit

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/dpeng/dpeng/hw"
)

const (
	// headroom is the number of available bytes that are left for the rest of the process.
	headroom = 8 << 20
	// The kernel needs up to 1/overheadRatio of a mapping's size for its page tables and index.
	overheadRatio = 128

	// One measurement admits up to maxCredit bytes, for up to creditLifetime, without another.
	maxCredit      = 64 << 20
	creditLifetime = time.Second
)

// A reservationTracker tracks the reservations of one process.
type reservationTracker struct {
	measure func() constraint // called with mu held

	mu           sync.Mutex // guards the fields below; no other lock is acquired under it
	released     sync.Cond  // broadcast when pendingBytes decreases
	pendingBytes int        // reserved, and possibly not yet in the kernel's counters
	creditBytes  int        // may be reserved without calling measure
	creditExpiry time.Time
}

func newReservationTracker(measure func() constraint) *reservationTracker {
	t := &reservationTracker{measure: measure}
	t.released.L = &t.mu
	return t
}

var process = newReservationTracker((&system{root: "/"}).findTightestConstraint)

// Reserve reserves size bytes, or returns an [hw.ErrLimit] that names the limit. The caller
// calls release once it has faulted in the memory, or has failed to.
func Reserve(size int) (release func(), err error) { return process.reserve(size) }

// ReserveUntouched is [Reserve] for the pages that registering mem would allocate: those
// of anonymous mappings that are not resident. File pages are reclaimable and do not count.
func ReserveUntouched(mem []byte, access hw.Access) (release func(), err error) {
	if len(mem) <= maxCredit/4 { // Assuming the worst is cheaper than reading /proc/self/maps.
		if release, err := Reserve(len(mem)); err == nil {
			return release, nil
		}
	}
	size := countUntouchedBytes(mem, access.Has(hw.LocalWrite))
	if size == 0 {
		return func() {}, nil
	}
	return Reserve(size)
}

func (t *reservationTracker) reserve(size int) (release func(), err error) {
	charge := max(size, os.Getpagesize())
	t.mu.Lock()
	defer t.mu.Unlock()
	for charge > t.creditBytes || time.Now().After(t.creditExpiry) {
		tightest := t.measure()
		available := max(tightest.availableBytes-headroom, 0)
		available -= available / overheadRatio
		if charge > available {
			t.creditBytes = 0
			return nil, fmt.Errorf("%w: %d bytes requested, %d available under %s", hw.ErrLimit, size, available, tightest.description)
		}
		if surplus := available - t.pendingBytes - charge; surplus >= 0 {
			// Only a part of surplus becomes credit, because the Go heap and other processes grow too.
			t.creditBytes, t.creditExpiry = charge+min(surplus/4, maxCredit), time.Now().Add(creditLifetime)
			break
		}
		// The measurement already includes an unknown part of pendingBytes, so rejecting
		// the request now could be wrong.
		t.released.Wait()
	}
	t.creditBytes -= charge
	t.pendingBytes += charge
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.pendingBytes -= charge
		t.released.Broadcast()
	}, nil
}
