package soak

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/bench/internal/harness"
)

// Usage is a process's resource usage.
type Usage struct {
	Descriptors int64 `json:"descriptors"`
	Mappings    int64 `json:"mappings"` // of files and shared memory; anonymous mappings count in Resident
	Goroutines  int64 `json:"goroutines"`
	Heap        int64 `json:"heap_bytes"` // live at the last garbage collection
	Resident    int64 `json:"resident_bytes"`
}

var usageNames = [...]string{"descriptors", "mappings", "goroutines", "bytes of heap", "resident bytes"}

func (u *Usage) fields() [len(usageNames)]*int64 {
	return [...]*int64{&u.Descriptors, &u.Mappings, &u.Goroutines, &u.Heap, &u.Resident}
}

// readUsage reads /proc. If descriptors are exhausted, the unreadable values are 0; the
// connections then report the failure.
func readUsage() Usage {
	descriptors, _ := os.ReadDir("/proc/self/fd")
	maps, _ := os.ReadFile("/proc/self/maps")
	statm, _ := os.ReadFile("/proc/self/statm")
	var size, resident int64
	_, _ = fmt.Sscan(string(statm), &size, &resident)
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return Usage{
		Descriptors: int64(len(descriptors)), Mappings: int64(bytes.Count(maps, []byte(" /"))),
		Goroutines: int64(runtime.NumGoroutine()), Heap: int64(live[0].Value.Uint64()), Resident: resident * int64(os.Getpagesize()),
	}
}

// A leakDetector compares resource usage with limits that depend on the connection count but
// not on time, so that any steady leak eventually exceeds them.
type leakDetector struct {
	baseline               Usage // before the load
	idleLimits, loadLimits Usage // without and with open connections
	peak, last             Usage
	excessCount            int // consecutive samples above a limit
}

// leakSampleCount consecutive samples above a limit are a leak. The delay allows for resources
// that are released lazily.
const leakSampleCount = 10

func newLeakDetector(c Config) leakDetector {
	const kib, mib = 1 << 10, 1 << 20
	peers, bufferSize := int64(len(c.Peers)-1), int64(c.bufferSize())
	connectionCount := 2 * peers * int64(c.QPs)
	// A peer has up to two sessions on shm, and a histogram.
	margin := Usage{16 + 4*peers, 32 + 4*peers + connectionCount/16, 16 + 4*peers + 2*int64(c.Pollers), 16*mib + peers*512*kib + connectionCount*16*kib, 0}
	// A connection holds its own memory, and on shm also maps its peer's.
	perConnection := Usage{6, 8, 4, 2*bufferSize + 512*kib, 2*bufferSize + 512*kib}

	runtime.GC()
	d := leakDetector{baseline: readUsage()}
	d.peak, d.last = d.baseline, d.baseline
	for i, base := range d.baseline.fields() {
		*d.idleLimits.fields()[i] = *base + *margin.fields()[i]
		*d.loadLimits.fields()[i] = *base + *margin.fields()[i] + connectionCount**perConnection.fields()[i]
	}
	// The collector lets the heap double, and returns pages slowly.
	d.loadLimits.Resident = (d.loadLimits.Resident + 2*d.loadLimits.Heap) * raceMemoryFactor
	d.idleLimits.Resident = d.loadLimits.Resident
	return d
}

// sampleUsage updates last and peak, and returns an error for the first value above limits.
func (d *leakDetector) sampleUsage(limits Usage) (leak error) {
	d.last = readUsage()
	for i, n := range d.last.fields() {
		peak, limit := d.peak.fields()[i], *limits.fields()[i]
		if *peak = max(*peak, *n); *n > limit && leak == nil {
			leak = fmt.Errorf("the process has %d %s: it began with %d, expected at most %d", *n, usageNames[i], *d.baseline.fields()[i], limit)
		}
	}
	return leak
}

// checkUnderLoad takes one sample, and returns an error if it confirms a leak.
func (d *leakDetector) checkUnderLoad() error {
	leak := d.sampleUsage(d.loadLimits)
	if d.excessCount++; leak == nil {
		d.excessCount = 0
	}
	if d.excessCount < leakSampleCount {
		return nil
	}
	return leak
}

// waitForBaseline waits up to timeout for usage to return to idleLimits, after every connection
// has closed.
func (d *leakDetector) waitForBaseline(timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); ; time.Sleep(timeout / 50) {
		runtime.GC()
		if leak := d.sampleUsage(d.idleLimits); leak == nil || time.Now().After(deadline) {
			return leak
		}
	}
}

// checkMemory rejects a soak that needs more than half of the host's memory.
func checkMemory(requiredBytes int) error {
	var host unix.Sysinfo_t
	if err := unix.Sysinfo(&host); err != nil {
		return err
	}
	if totalBytes := host.Totalram * uint64(host.Unit); uint64(requiredBytes) > totalBytes/2 {
		return harness.InputErrorf("the QPs would need %d MiB of the host's %d, expected at most half: use fewer, or a smaller size", requiredBytes>>20, totalBytes>>20)
	}
	return nil
}
