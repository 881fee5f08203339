// Package format defines the interface of a ring format: the layout of WQEs, CQEs and
// doorbells in one family of HCAs. It also implements the layouts that mlx5, mlx4 and
// mthca share.
//
// Each ring has a driver side, which is the same for hardware and for the software HCA,
// and a device side, which only the software HCA runs:
//
//	hw.SendWR     -> SendWriter -> send ring    -> SendReader -> WQE
//	hw.RecvWR     -> RecvWriter -> receive ring -> RecvReader -> RecvWQE
//	hw.Completion <- CQReader   <- CQ ring      <- CQWriter   <- hw.Completion
//
// WQE sizes are counted in units of 16 bytes ([DataSegment16]) and in blocks of 64 bytes
// ([WQEBB]). A pass is one traversal of a ring; the parity of the pass number is the owner
// bit of some formats.
//
// A format only encodes and decodes. The caller validates work requests, tracks free
// slots, and serializes the calls to each side of a ring.
package format

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// A Format creates both sides of each kind of ring. Every constructor requires zeroed
// memory, and a ring's writer must be created before its reader.
type Format interface {
	Name() string
	Limits() Limits

	// SendGeometry returns [hw.ErrLimit] if no send ring can hold a queue of the given size.
	SendGeometry(SendQueue, hw.QPSize) (Geometry, error)
	RecvGeometry(depth, sges int) Geometry
	SRQGeometry(depth, sges int) Geometry
	CQGeometry(depth int) Geometry
	// RingOffsets returns the offsets of the two rings in their QP's buffer.
	RingOffsets(send, recv Geometry) (sendOffset, recvOffset int)
	// EncodeAV encodes an address vector. It returns an error if the format cannot represent the address.
	EncodeAV(*Address) (AV, error)

	SendWriter(Ring, SendQueue) SendWriter
	RecvWriter(Ring) RecvWriter
	SRQWriter(Ring) SRQWriter
	CQReader(Ring) CQReader

	SendReader(Ring, SendQueue) SendReader
	RecvReader(Ring) RecvReader
	SRQReader(Ring) RecvReader
	CQWriter(Ring) CQWriter
}

// Limits lists the device features that a format restricts.
type Limits struct {
	UnsupportedCaps hw.Caps
	Ports           int // maximum number of ports per device
}

// A SendQueue holds the QP properties that determine the layout of send WQEs.
type SendQueue struct {
	Type hw.QPType
	// Checksums is set for a UD QP whose work requests may use checksum offload.
	Checksums bool
	// GetSource returns the source address of a datagram QP, which must set it. The result is
	// zero while the QP has no port.
	GetSource func() SourceAddress
}

// A SourceAddress holds the port and QP attributes that go into a datagram's headers.
type SourceAddress struct {
	Port    hw.PortInfo // its tables are read-only
	Framing wire.Framing

	PKeyIndex uint16
	QKey      uint32
	SendPSN   hw.PSN
}

// Geometry is the slot count and slot size of a ring. Both are powers of two.
type Geometry struct {
	Slots  int
	Stride int // bytes per slot
}

// Size returns the total size of the slots in bytes.
func (g Geometry) Size() int { return g.Slots * g.Stride }

const (
	// MaxSlots is the largest send ring in which 16-bit counters distinguish full from empty.
	MaxSlots = 1 << 15
	// MaxUnits is the maximum size of a WQE in units, and the mask of its size field.
	MaxUnits = 63
)

// NewSendGeometry returns the smallest send ring with at least slotCount slots of
// slotUnits units, for WQEs of up to maxWQEUnits units. size appears only in the error.
func NewSendGeometry(slotCount, slotUnits, maxWQEUnits int, size hw.QPSize) (Geometry, error) {
	if maxWQEUnits > MaxUnits || slotCount > MaxSlots {
		return Geometry{}, fmt.Errorf("%w: SendDepth %d, SendSGEs %d and Inline %d need %d slots and %d-byte WQEs; "+
			"a send ring supports at most %d slots and %d-byte WQEs",
			hw.ErrLimit, size.SendDepth, size.SendSGEs, size.Inline, slotCount, maxWQEUnits*UnitSize, MaxSlots, MaxUnits*UnitSize)
	}
	return Geometry{Slots: memutil.CeilPow2(slotCount), Stride: max(BlockSize, memutil.CeilPow2(slotUnits*UnitSize))}, nil
}

// A Ring is the memory and the doorbell of one queue.
type Ring struct {
	Geometry
	Num      uint32 // QP, SRQ or CQ number
	Buf      []byte // the slots
	Offset   int    // offset of Buf in the QP's buffer
	Record   []byte // the doorbell records
	Doorbell ring.Doorbell
}

// A Tag identifies a WQE in a CQE. Depending on the format and the ring, it is a counter,
// a slot index or a byte offset.
type Tag uint32
