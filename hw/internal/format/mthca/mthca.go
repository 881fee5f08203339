// Package mthca implements the ring format of InfiniHost III (Arbel) adapters in mem-free
// mode. Every field is big-endian.
//
// The driver writes each send WQE into a fixed-size slot, and its opcode and size into the
// link field of the previous slot. It then updates the doorbell record and rings the
// doorbell. The device follows the links up to the record's counter. A CQE identifies its
// WQE by byte offset, and the driver returns each CQE to the device by setting its owner
// bit.
package mthca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// Format implements [format.Format] and [format.Commander].
type Format struct{}

// A receive WQE starts with a next segment, and a CQE identifies it by byte offset.
var recvLayout = format.RecvLayout{HeaderUnits: 1, TagIsOffset: true}

// Name returns "mthca".
func (Format) Name() string { return "mthca" }

// Limits excludes send with invalidate, which has no mthca opcode.
func (Format) Limits() format.Limits {
	return format.Limits{UnsupportedCaps: hw.CapInvalidate, Ports: 2}
}

// SendGeometry allocates one slot of the maximum WQE size per work request.
func (Format) SendGeometry(q format.SendQueue, size hw.QPSize) (format.Geometry, error) {
	units := format.MaxWQEUnits(q.Type, destUnits, size.SendSGEs, format.InlineUnits(size.Inline))
	return format.NewSendGeometry(size.SendDepth, units, units, size)
}

// RecvGeometry allocates one slot of at least 64 bytes per work request.
func (Format) RecvGeometry(depth, sges int) format.Geometry {
	g := recvLayout.Geometry(depth, sges)
	g.Stride = max(g.Stride, format.BlockSize)
	return g
}

// SRQGeometry adds one slot for the tail of the free list.
func (f Format) SRQGeometry(depth, sges int) format.Geometry { return f.RecvGeometry(depth+1, sges) }

// CQGeometry uses 32-byte entries.
func (Format) CQGeometry(depth int) format.Geometry {
	return format.Geometry{Slots: memutil.CeilPow2(depth), Stride: cqeSize}
}

// RingOffsets puts the receive ring first, and aligns the send ring to its stride.
func (Format) RingOffsets(send, recv format.Geometry) (sendOffset, recvOffset int) {
	return memutil.AlignUp(recv.Size(), send.Stride), 0
}

// RecvWriter returns the driver side of a receive ring. It links each slot to the next;
// the links never change.
func (Format) RecvWriter(r format.Ring) format.RecvWriter {
	initRecord(r.Record, r.Num, recordRQ)
	putTerminators(r)
	for offset := 0; offset < len(r.Buf); offset += r.Stride {
		next := uint64((offset + r.Stride) % len(r.Buf))
		memutil.View[format.DataSegment16](r.Buf[offset:])[0].Set(next<<32 | uint64(min(r.Stride/format.UnitSize, format.MaxUnits)))
	}
	return recvLayout.NewWriter(r)
}

// SRQWriter returns the driver side of an SRQ.
func (Format) SRQWriter(r format.Ring) format.SRQWriter {
	initRecord(r.Record, r.Num, recordSRQ)
	putTerminators(r)
	return recvLayout.NewSRQWriter(r)
}

// putTerminators writes a list terminator to every data segment of the receive ring r.
func putTerminators(r format.Ring) {
	units := memutil.Slots[format.DataSegment16](r.Buf)
	for i := range units {
		if i*format.UnitSize%r.Stride != 0 {
			units[i].PutTerminator()
		}
	}
}

// RecvReader returns the device side of a receive ring.
func (Format) RecvReader(r format.Ring) format.RecvReader { return recvLayout.NewReader(r) }

// SRQReader returns the device side of an SRQ.
func (Format) SRQReader(r format.Ring) format.RecvReader { return recvLayout.NewSRQReader(r) }

// A doorbell record is two words: a counter, and queue number<<8 | type<<5.
const (
	recordCQ = 1 + iota
	recordArm
	recordSQ
	recordRQ
	recordSRQ

	recordSize = 8
)

func encodeRecordID(num, recordType uint32) uint32 { return num<<8 | recordType<<5 }

// initRecord writes the queue number and the record type to the second word of a doorbell record.
func initRecord(record []byte, num, recordType uint32) {
	format.WordAt(record[4:]).StoreRelaxed(encodeRecordID(num, recordType))
}
