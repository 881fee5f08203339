package format

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// A CQRing is one side's position in a completion ring. In every format the CQE, of type
// E, occupies the end of its slot, and its last byte holds the owner bit.
type CQRing[E any] struct {
	// Counter is the number of CQEs written (device side) or read (driver side).
	Counter uint32

	counterMask uint32 // the bits of Counter that the driver reports to the device
	entries     []E
	perSlot     int // elements of entries per slot; only the last is used
}

func newCQRing[E any](r Ring, counterMask uint32) CQRing[E] {
	entries := memutil.Slots[E](r.Buf)
	return CQRing[E]{counterMask: counterMask, entries: entries, perSlot: len(entries) / r.Slots}
}

// Entry returns the CQE at Counter+i, and whether that position is in an odd pass.
func (r *CQRing[E]) Entry(i int) (e *E, isOddPass bool) {
	index := (int(r.Counter)+i+1)*r.perSlot - 1
	return &r.entries[index&(len(r.entries)-1)], index&len(r.entries) != 0
}

// Advance adds n to Counter.
func (r *CQRing[E]) Advance(n int) { r.Counter += uint32(n) }

// A CQConsumer is the driver-side CQ state that all formats share.
type CQConsumer[E any] struct {
	CQRing[E]
	Doorbell ring.Doorbell
	// EventCount is the number of completion events. An arm command carries its low bits
	// as the sequence number.
	EventCount uint32

	record *Word
}

// NewCQConsumer returns the driver-side state of r. The consumer counter is the first word
// of r.Record.
func NewCQConsumer[E any](r Ring, counterMask uint32) CQConsumer[E] {
	return CQConsumer[E]{CQRing: newCQRing[E](r, counterMask), Doorbell: r.Doorbell, record: WordAt(r.Record)}
}

// Consume advances past n CQEs and publishes the consumer counter, which returns their
// slots to the device.
func (c *CQConsumer[E]) Consume(n int) {
	c.Advance(n)
	c.record.StoreRelease(c.Counter & c.counterMask)
}

// RecordEvent implements [CQReader].
func (c *CQConsumer[E]) RecordEvent() { c.EventCount++ }

// A CQProducer is the device-side CQ state that all formats share. Writers fill a batch in
// reverse order. The driver stops at the first CQE that it does not own, so only the first
// CQE of the batch needs a release store.
type CQProducer[E any] struct{ CQRing[E] }

// NewCQProducer returns the device-side state of r. It sets the last byte of every slot to
// unused, the value that marks a CQE as invalid.
func NewCQProducer[E any](r Ring, counterMask uint32, unused uint8) CQProducer[E] {
	for end := r.Stride; end <= len(r.Buf); end += r.Stride {
		r.Buf[end-1] = unused
	}
	return CQProducer[E]{newCQRing[E](r, counterMask)}
}

// HasUnreadCQEs reports whether a driver whose consumer counter is consumed has CQEs left to read.
func (p *CQProducer[E]) HasUnreadCQEs(consumed uint32) bool {
	return (consumed-p.Counter)&p.counterMask != 0
}

// IsFastPathRecv reports whether c is a successful receive on a connected QP with no
// flags, the most common completion.
func IsFastPathRecv(c *hw.Completion) bool {
	return c.Op == hw.OpRecv && c.Status == hw.Success && c.Flags == 0
}
