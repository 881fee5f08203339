package memcopy

import (
	"time"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

const (
	// minNonTemporalSize is the length from which a non-temporal copy may be faster.
	minNonTemporalSize = 32 << 10
	// trialInterval is the number of long copies per trial of the slower method.
	trialInterval = 64
)

// An AdaptiveCopier copies to memory that another core has read and will read again.
// Reacquiring each cache line from a distant core is slow, and a non-temporal copy is then
// three times as fast. Between nearby cores it is slower. Threads migrate, so both methods
// are timed continuously. The zero value is ready for one goroutine at a time.
type AdaptiveCopier struct {
	isNonTemporal bool
	copies        uint
	cost          float64 // of the current method, in nanoseconds per byte, smoothed
}

// Copy is [Copy].
func (c *AdaptiveCopier) Copy(dst, src []byte) {
	if len(src) < minNonTemporalSize {
		copy(dst, src)
		return
	}
	c.copies++
	trial, start := c.copies%trialInterval == 0, time.Now()
	if c.isNonTemporal != trial {
		copyNonTemporal(dst, src)
	} else {
		Copy(dst, src)
	}
	switch cost := float64(time.Since(start)) / float64(len(src)); {
	case !trial:
		c.cost += (min(cost, 2*c.cost+1) - c.cost) / 8 // The bound limits the effect of an interrupt.
	case cost < c.cost:
		c.isNonTemporal, c.cost = !c.isNonTemporal, cost
	}
}

func copyNonTemporal(dst, src []byte) {
	head := int(-memutil.Addr(dst) % ring.CacheLine)
	tail := head + (len(src)-head)&^(ring.CacheLine-1)
	copy(dst[:head], src)
	copyStream(dst[head:tail], src[head:tail])
	copy(dst[tail:], src[tail:])
}
