// Package mlx4 implements the ring format of ConnectX to ConnectX-3 adapters, as defined
// in rdma-core's <infiniband/mlx4dv.h>. Every field is big-endian.
//
// The driver writes each send WQE into a fixed-size slot, flips its owner bit, and writes
// the QPN to the doorbell; there is no send doorbell record. The device reads WQEs while
// their owner bit equals the parity of the current pass, and CQEs transfer to the driver
// in the same way. QP paths and port tables reach the device as firmware commands.
//
// Inline receive must be disabled.
package mlx4

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// Format implements [format.Format] and [format.Commander].
type Format struct {
	// WideCQEs selects 64-byte instead of 32-byte CQEs for new completion rings.
	WideCQEs bool
}

// A receive WQE holds only data segments. In an SRQ, a next segment (wqe_srq_next_seg) precedes them.
var recvLayout, srqLayout = format.RecvLayout{}, format.RecvLayout{HeaderUnits: 1}

// Name returns "mlx4".
func (Format) Name() string { return "mlx4" }

// Limits allows two ports, because a QP's path encodes its port in one bit.
func (Format) Limits() format.Limits { return format.Limits{Ports: 2} }

// SendGeometry allocates one slot of the maximum WQE size per work request, plus the
// prefetch headroom.
func (Format) SendGeometry(q format.SendQueue, size hw.QPSize) (format.Geometry, error) {
	var units int
	switch {
	case q.Type.IsSpecial():
		units = max(countInlineUnits(1, maxHeaderSize)+size.SendSGEs, countInlineUnits(1, maxHeaderSize+size.Inline)) + 2
	case q.Type.IsDatagram():
		units = format.MaxWQEUnits(q.Type, destUnits, size.SendSGEs, countInlineUnits(1+destUnits, size.Inline))
	default:
		units = format.MaxWQEUnits(q.Type, 0, size.SendSGEs, countInlineUnits(2, size.Inline))
	}
	stride := max(format.BlockSize, memutil.CeilPow2(units*format.UnitSize))
	return format.NewSendGeometry(size.SendDepth+countHeadroomSlots(stride), units, units, size)
}

// countHeadroomSlots returns the number of send ring slots that must stay unposted,
// because the HCA prefetches 2 KiB ahead.
func countHeadroomSlots(stride int) int { return 2048/stride + 1 }

// RecvGeometry allocates one slot per work request.
func (Format) RecvGeometry(depth, sges int) format.Geometry { return recvLayout.Geometry(depth, sges) }

// SRQGeometry adds one slot for the tail of the free list.
func (Format) SRQGeometry(depth, sges int) format.Geometry { return srqLayout.Geometry(depth+1, sges) }

// CQGeometry selects the slot size by f.WideCQEs. The reader and the writer support both sizes.
func (f Format) CQGeometry(depth int) format.Geometry {
	g := format.Geometry{Slots: memutil.CeilPow2(depth), Stride: cqeSize}
	if f.WideCQEs {
		g.Stride *= 2
	}
	return g
}

// RingOffsets puts the ring with the larger stride first, and the send ring on a tie.
func (Format) RingOffsets(send, recv format.Geometry) (sendOffset, recvOffset int) {
	if recv.Stride > send.Stride {
		return recv.Size(), 0
	}
	return 0, send.Size()
}

// RecvWriter returns the driver side of a receive ring.
func (Format) RecvWriter(r format.Ring) format.RecvWriter { return recvLayout.NewWriter(r) }

// RecvReader returns the device side of a receive ring.
func (Format) RecvReader(r format.Ring) format.RecvReader { return recvLayout.NewReader(r) }

// SRQWriter returns the driver side of an SRQ.
func (Format) SRQWriter(r format.Ring) format.SRQWriter { return srqLayout.NewSRQWriter(r) }

// SRQReader returns the device side of an SRQ.
func (Format) SRQReader(r format.Ring) format.RecvReader { return srqLayout.NewSRQReader(r) }
