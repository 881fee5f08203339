package hca

import (
	"time"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// A WritePrefetcher holds the address at which a producer writes its next record. The
// consumer polls those cache lines, and acquiring them from a distant core lasts about as
// long as preparing a short record. Prefetching them lets the two overlap.
//
// The address is harmless after the ring is unmapped. Any goroutine may call Prefetch, and
// one at a time the other methods. The zero value prefetches nothing.
type WritePrefetcher struct {
	addr ring.Word64

	isDisabled       bool           // PrefetchSpeculatively does not prefetch
	speculationCount uint           // calls of PrefetchSpeculatively
	sampledCost      *time.Duration // the cost that Set is to update, if any
	sampleStart      time.Duration
	// The smoothed time from PrefetchSpeculatively to Set, with and without the prefetch.
	costWithPrefetch, costWithoutPrefetch time.Duration
}

// sampleInterval is the number of speculative prefetches per timing sample.
const sampleInterval = 128

var epoch = time.Now()

// Set stores the address of p's next record. It is called after each Publish.
func (w *WritePrefetcher) Set(p *ring.Producer) {
	if cost := w.sampledCost; cost != nil {
		bound := 2*min(w.costWithPrefetch, w.costWithoutPrefetch) + 100*time.Nanosecond // It limits the effect of an interrupt.
		*cost += (min(time.Since(epoch)-w.sampleStart, bound) - *cost) / 16
		w.sampledCost = nil
		// Disable prefetching only if it is over 12.5% slower: it also makes the consumer
		// request the cache line earlier, which the timer does not measure.
		w.isDisabled = w.costWithPrefetch > w.costWithoutPrefetch+w.costWithoutPrefetch/8
	}
	w.addr.Store(p.NextAddr())
}

// Prefetch starts to fetch the lines for writing. It is for a record that is about to be
// written.
func (w *WritePrefetcher) Prefetch() {
	if addr := w.addr.Load(); addr != 0 {
		memutil.PrefetchLinesForWrite(addr, 2)
	}
}

// PrefetchSpeculatively is Prefetch for a record that is only likely. If the record comes
// late, the consumer is fetching the lines back just when the producer needs them, which is
// slower than no prefetch. Both alternatives are therefore timed continuously.
func (w *WritePrefetcher) PrefetchSpeculatively() {
	if w.speculationCount++; w.speculationCount%sampleInterval == 0 {
		w.startSample()
	} else if !w.isDisabled {
		w.Prefetch()
	}
}

func (w *WritePrefetcher) startSample() {
	w.sampledCost, w.sampleStart = &w.costWithoutPrefetch, time.Since(epoch)
	if w.speculationCount/sampleInterval%2 == 0 {
		w.sampledCost = &w.costWithPrefetch
		w.Prefetch()
	}
}
