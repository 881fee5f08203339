package spin

import (
	"runtime"
	"time"

	"github.com/dpeng/dpeng/ring"
)

// A Mutex is a spin lock for a ring that nearly always has one user. It costs half as much
// as a sync.Mutex, because Unlock wakes no waiter: waiters poll. The zero value is
// unlocked.
type Mutex struct{ held ring.Word32 }

// Lock acquires the lock.
func (m *Mutex) Lock() {
	if m.held.Swap(1) != 0 {
		m.wait()
	}
}

// Unlock releases the lock.
func (m *Mutex) Unlock() { m.held.StoreRelease(0) }

func (m *Mutex) wait() {
	const spins, yields = 200, 400
	for attempt := 0; m.held.Load() != 0 || m.held.Swap(1) != 0; attempt++ {
		switch {
		case attempt > spins+yields:
			time.Sleep(20 * time.Microsecond)
		case attempt > spins:
			runtime.Gosched()
		}
	}
}
