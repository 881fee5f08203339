//go:build verbs && cgo

package ibv

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A Family maps the rings of one provider's newly created queues. After that, the provider
// must not post to, poll or arm those queues, and it no longer removes a destroyed QP's CQEs
// from a mapped CQ.
type Family interface {
	format.Format
	// NewQP creates a QP without the provider features that the Format cannot decode.
	NewQP(PD, QPConfig) (QP, error)
	MapQP(QP) (QPRings, error)
	MapSRQ(SRQ) (format.Ring, error)
	MapCQ(CQ) (format.Ring, error)
}

// An AHMapper is a [Family] that supports UD QPs.
type AHMapper interface {
	// MapAH returns a copy of the address handle's address vector.
	MapAH(*AH) (format.AV, error)
}

// QPRings holds the send and receive rings of a QP. With an SRQ, Recv.Slots is 0.
type QPRings struct{ Send, Recv format.Ring }

var errLayout = errors.New("the direct path does not support the provider's ring layout")

// CheckGeometry checks that the rings can hold all outstanding requests of a QP of size.
func (r *QPRings) CheckGeometry(f format.Format, queue format.SendQueue, size hw.QPSize) error {
	send, err := f.SendGeometry(queue, size)
	if err != nil {
		return err
	}
	if r.Send.Slots > format.MaxSlots {
		return fmt.Errorf("%w: the send ring has %d slots, expected at most %d: use a smaller SendDepth, fewer SGEs or less inline data",
			hw.ErrLimit, r.Send.Slots, format.MaxSlots)
	}
	// A ring with a larger stride needs fewer slots for its prefetch headroom.
	send.Slots = max(size.SendDepth, send.Size()/max(send.Stride, r.Send.Stride))
	if err := CheckGeometry(r.Send, send); err != nil || r.Recv.Slots == 0 {
		return err
	}
	return CheckGeometry(r.Recv, f.RecvGeometry(size.RecvDepth, size.RecvSGEs))
}

// CheckGeometry checks that r has at least the required slot count and stride, and that its
// slot count is a power of two.
func CheckGeometry(r format.Ring, required format.Geometry) error {
	if r.Slots < required.Slots || r.Stride < required.Stride || r.Slots&(r.Slots-1) != 0 {
		return fmt.Errorf("%w: %d slots of %d bytes, expected a power of two of at least %d slots of at least %d bytes", errLayout, r.Slots, r.Stride, required.Slots, required.Stride)
	}
	return nil
}

// NewWriters returns the writers of a QP in RESET. The provider has zeroed the QP's doorbell
// records.
func (r *QPRings) NewWriters(f format.Format, queue format.SendQueue) (send format.SendWriter, recv format.RecvWriter) {
	if r.Send.Slots > 0 {
		clear(r.Send.Buf)
		send = f.SendWriter(r.Send, queue)
	}
	if r.Recv.Slots > 0 {
		recv = f.RecvWriter(r.Recv)
	}
	return send, recv
}

// mapRing returns the ring at buf, without a doorbell. Its doorbell record is wordCount 32-bit
// words from record[firstWord]. If slots is 0, it returns the zero Ring.
func mapRing[W any](buf unsafe.Pointer, slots, stride int, record *W, firstWord, wordCount int) format.Ring {
	if slots == 0 {
		return format.Ring{}
	}
	g := format.Geometry{Slots: slots, Stride: stride}
	return format.Ring{Geometry: g, Buf: bytesAt(buf, 0, g.Size()), Record: bytesAt(unsafe.Pointer(record), 4*firstWord, 4*wordCount)}
}

// bytesAt returns the n bytes at p+offset. It does not access them, since they may be MMIO.
func bytesAt(p unsafe.Pointer, offset, n int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(p, offset)), n)
}
