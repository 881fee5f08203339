// Package mlx5 implements the ring format of ConnectX-4 and later adapters, as defined in
// rdma-core's <infiniband/mlx5dv.h>. Every field is big-endian.
//
// The driver writes variable-length send WQEs of whole 64-byte blocks, stores the block
// counter in the doorbell record, and writes the first 8 bytes of the last WQE to the
// doorbell. The device reads WQEs up to that counter. A CQE belongs to the driver if its
// opcode is valid and its owner bit equals the parity of the current pass.
//
// Scatter-to-CQE, CQE compression and WQE signatures must be disabled.
package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// Format implements [format.Format].
type Format struct{}

// A receive WQE holds only data segments. In an SRQ, a next segment (wqe_srq_next_seg) precedes them.
var recvLayout, srqLayout = format.RecvLayout{}, format.RecvLayout{HeaderUnits: 1}

// Name returns "mlx5".
func (Format) Name() string { return "mlx5" }

// Limits allows 16 ports and every capability.
func (Format) Limits() format.Limits { return format.Limits{Ports: 16} }

// SendGeometry sizes the ring for SendDepth WQEs of the maximum size.
func (Format) SendGeometry(q format.SendQueue, size hw.QPSize) (format.Geometry, error) {
	units := format.MaxWQEUnits(q.Type, countDestUnits(q), size.SendSGEs, format.InlineUnits(size.Inline))
	return format.NewSendGeometry(countBlocks(units)*size.SendDepth, blockUnits, units, size)
}

// RecvGeometry allocates one slot per work request.
func (Format) RecvGeometry(depth, sges int) format.Geometry { return recvLayout.Geometry(depth, sges) }

// SRQGeometry adds one slot for the tail of the free list.
func (Format) SRQGeometry(depth, sges int) format.Geometry { return srqLayout.Geometry(depth+1, sges) }

// CQGeometry uses 64-byte slots. The reader and the writer also support 128-byte slots.
func (Format) CQGeometry(depth int) format.Geometry {
	return format.Geometry{Slots: memutil.CeilPow2(depth), Stride: cqeSize}
}

// RingOffsets puts the receive ring first.
func (Format) RingOffsets(_, recv format.Geometry) (sendOffset, recvOffset int) {
	return memutil.AlignUp(recv.Size(), format.BlockSize), 0
}

// RecvWriter returns the driver side of a receive ring.
func (Format) RecvWriter(r format.Ring) format.RecvWriter { return recvLayout.NewWriter(r) }

// RecvReader returns the device side of a receive ring.
func (Format) RecvReader(r format.Ring) format.RecvReader { return recvLayout.NewReader(r) }

// SRQWriter returns the driver side of an SRQ.
func (Format) SRQWriter(r format.Ring) format.SRQWriter { return srqLayout.NewSRQWriter(r) }

// SRQReader returns the device side of an SRQ.
func (Format) SRQReader(r format.Ring) format.RecvReader { return srqLayout.NewSRQReader(r) }
