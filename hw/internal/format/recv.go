package format

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A RecvLayout creates both sides of a receive ring. In every format a receive WQE is one
// slot that ends in data segments, and the doorbell record counts posted WQEs.
type RecvLayout struct {
	// HeaderUnits is the number of units in a slot before its data segments.
	HeaderUnits int
	// TagIsOffset makes a WQE's tag its byte offset. Otherwise the tag is its counter or,
	// in an SRQ, its slot index.
	TagIsOffset bool
}

// Geometry returns the smallest ring with at least slots slots of sges data segments.
func (l RecvLayout) Geometry(slots, sges int) Geometry {
	return Geometry{Slots: memutil.CeilPow2(slots), Stride: memutil.CeilPow2((l.HeaderUnits + sges) * UnitSize)}
}

// recvRing is the state that both sides of a receive ring have.
type recvRing struct {
	units          []DataSegment16
	stride, header int // in units
	tagStep        Tag // difference between the tags of adjacent slots
	tagMask        Tag
	record         *Word
	counter        uint16 // WQEs posted (driver side) or consumed (device side)
}

func (l RecvLayout) newRing(r Ring) recvRing {
	rr := recvRing{
		units: memutil.Slots[DataSegment16](r.Buf), stride: r.Stride / UnitSize, header: l.HeaderUnits,
		tagStep: 1, tagMask: 0xffff, record: WordAt(r.Record),
	}
	if l.TagIsOffset {
		rr.tagStep, rr.tagMask = Tag(r.Stride), Tag(r.Size()-1)
	}
	return rr
}

func (r *recvRing) slot(i uint16) []DataSegment16 {
	return r.units[int(i)*r.stride&(len(r.units)-1):][:r.stride]
}

func (r *recvRing) slotIndex(tag Tag) uint16 { return uint16(tag / r.tagStep) }

func (r *recvRing) Len() int { return int(uint16(r.record.LoadAcquire()) - r.counter) }

func (r *recvRing) publish(n int) {
	r.counter += uint16(n)
	r.record.StoreRelease(uint32(r.counter))
}

func (r *recvRing) put(slot uint16, sgl []hw.SGE) {
	if rest := putList(r.slot(slot)[r.header:], sgl); len(rest) > 0 {
		rest[0].PutTerminator()
	}
}

func (r *recvRing) List(tag Tag, dst []Segment) (n int) {
	list := r.slot(r.slotIndex(tag))[r.header:]
	for ; n < len(list) && n < len(dst); n++ {
		if dst[n] = list[n].Data(); dst[n].LKey == TerminatorLKey && dst[n].Len == 0 {
			break
		}
	}
	return n
}

type recvWriter struct{ recvRing }

// NewWriter returns the driver side of a receive ring.
func (l RecvLayout) NewWriter(r Ring) RecvWriter { return &recvWriter{l.newRing(r)} }

func (r *recvWriter) Post(wrs []hw.RecvWR) {
	for i := 0; i < len(wrs); i++ {
		rest := r.units[(int(r.counter)+i)*r.stride&(len(r.units)-1)+r.header:]
		if r.stride == 1 {
			i += putSingleSGEs(rest, wrs[i:])
		} else if r.stride > r.header+1 {
			i += putTerminatedSingleSGEs(rest, r.stride, wrs[i:])
		}
		if i < len(wrs) {
			r.put(r.counter+uint16(i), wrs[i].SGL)
		}
	}
	r.publish(len(wrs))
}

// putSingleSGEs encodes the leading work requests that have one non-empty SGE, into slots
// of one unit, and returns their number.
func putSingleSGEs(slots []DataSegment16, wrs []hw.RecvWR) int {
	wrs = wrs[:min(len(wrs), len(slots))]
	for i := range wrs {
		sgl := wrs[i].SGL
		if len(sgl) != 1 || len(sgl[0].Buf) == 0 {
			return i
		}
		slots[i].PutData(&sgl[0])
	}
	return len(wrs)
}

// putTerminatedSingleSGEs is putSingleSGEs for slots that also need a terminator segment.
func putTerminatedSingleSGEs(units []DataSegment16, stride int, wrs []hw.RecvWR) (n int) {
	for index := 0; n < len(wrs) && index+1 < len(units); n, index = n+1, index+stride {
		sgl, list := wrs[n].SGL, (*[2]DataSegment16)(units[index:index+2])
		if len(sgl) != 1 || len(sgl[0].Buf) == 0 {
			break
		}
		list[0].PutData(&sgl[0])
		list[1].PutTerminator()
	}
	return n
}

type recvReader struct{ recvRing }

// NewReader returns the device side of a receive ring.
func (l RecvLayout) NewReader(r Ring) RecvReader { return &recvReader{l.newRing(r)} }

func (r *recvReader) Peek(dst []RecvWQE) int {
	dst = dst[:min(len(dst), r.Len())]
	units, stride, step, tagMask := r.units, r.stride, r.tagStep, r.tagMask
	index, tag := int(r.counter)*stride+r.header, Tag(r.counter)*step
	for i := range dst {
		dst[i].Segment, dst[i].Tag = units[index&(len(units)-1)].Data(), tag&tagMask
		index, tag = index+stride, tag+step
	}
	return len(dst)
}

func (r *recvReader) Consume(n int) { r.counter += uint16(n) }
