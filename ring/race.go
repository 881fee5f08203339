//go:build race

package ring

import "sync/atomic"

// The race detector ignores synchronization through mapped memory, and would report races
// on the buffers that such words publish. Each word therefore has a proxy in Go memory,
// selected by its page offset, which is the same in every mapping.
var raceProxies [1024]atomic.Uint32

func raceRelease(addr uintptr) { raceProxies[addr/4%1024].Add(1) }
func raceAcquire(addr uintptr) { raceProxies[addr/4%1024].Load() }
