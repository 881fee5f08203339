package baseline

import (
	"context"
	"time"

	"github.com/dpeng/dpeng/internal/memcopy"
)

// newMemoryLimitRunner returns a runner for the minimum work that row requires in
// shared memory.
func newMemoryLimitRunner(row Row, cpus CPUs) runner {
	return func(_ context.Context, d time.Duration) (float64, error) {
		if row.Test.IsLatency() {
			return measurePingPong(cpus, d, new(counter), new(counter))
		}
		return measureCopyRate(cpus, d, row.Size)
	}
}

// measureCopyRate transfers messages in batches, and returns the rate of those that
// the receiver has acknowledged. Messages up to maxRingMessageSize go through a
// ring. The sender copies larger ones once, into a single buffer that the receiver
// does not read.
func measureCopyRate(cpus CPUs, d time.Duration, size int) (rate float64, err error) {
	const (
		ringSlots          = 1024
		maxRingMessageSize = 256
		batchBytes         = 1 << 20
		clockBytes         = 256 << 10 // between clock reads
	)
	slotCount, batchSize := int64(ringSlots), int64(max(1, min(32, batchBytes/size)))
	if size > maxRingMessageSize {
		slotCount = 1
	}
	var (
		source, sink   = allocTouched(size), allocTouched(size)
		shared         = allocTouched(int(slotCount) * size)
		sent, consumed = new(counter), new(counter)
	)
	slotAt := func(n int64) []byte { return shared[int(n&(slotCount-1))*size:][:size] }

	err = runOnPinnedThreads(cpus, func() {
		defer sent.Store(stopped)
		var n, acknowledged int64
		start := time.Now()
		for time.Since(start) < d {
			for range max(1, clockBytes/(int(batchSize)*size)) {
				if required := n + batchSize - ringSlots; acknowledged < required {
					acknowledged = consumed.waitFor(required)
				}
				for end := n + batchSize; n < end; n++ {
					memcopy.Copy(slotAt(n), source)
				}
				sent.Store(n)
			}
		}
		rate = float64(consumed.waitFor(n)) / time.Since(start).Seconds()
	}, func() {
		for n, end := int64(0), sent.waitFor(1); end != stopped; n, end = end, sent.waitFor(end+1) {
			for ; slotCount > 1 && n < end; n++ {
				copy(sink, slotAt(n))
			}
			consumed.Store(end)
		}
	})
	return rate, err
}
