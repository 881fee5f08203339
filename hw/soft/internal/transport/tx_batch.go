package transport

import (
	"time"

	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

// A system call costs as much as dozens of small packets. So the first doorbell after
// a poll sends immediately, and the packets of later doorbells are deferred until the
// next poll and sent as one batch.
const (
	maxDeferredPackets = 64
	maxDeferredBytes   = 56 << 10
	// maxDeferral bounds the delay if the program has stopped polling.
	maxDeferral = time.Millisecond
)

// A txBatch counts the packets that were reserved since the last flush.
type txBatch struct {
	packets, bytes int
	sentSincePoll  bool // a doorbell has sent packets since the last poll
	flushTimer     hca.FlushTimer
}

// flushOrDefer replaces flush at the end of an RC doorbell.
func (p *Port) flushOrDefer() {
	b := &p.batch
	if !b.sentSincePoll || b.packets >= maxDeferredPackets || b.bytes >= maxDeferredBytes || p.hca.Asleep() {
		b.sentSincePoll = b.sentSincePoll || b.packets > 0
		p.flush()
		return
	}
	if p.now = 0; b.packets > 0 {
		p.hca.ArmFlushTimer(&b.flushTimer, maxDeferral)
	}
}

// flush sends the batch and invalidates p.now. Every call from the HCA that may have
// reserved a packet or read the time ends with it.
func (p *Port) flush() {
	if p.batch.packets > 0 {
		p.medium.Flush()
	}
	p.batch.packets, p.batch.bytes, p.now = 0, 0, 0
}
