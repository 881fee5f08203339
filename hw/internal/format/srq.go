package format

import "github.com/dpeng/dpeng/hw"

// An SRQ's slots form a linked list: the first word of each slot is the tag of the slot
// that the device consumes next. Freed slots are appended at the tail. The tail slot is
// never posted, so the ring needs depth+1 slots, and the link of a posted slot never
// changes.

func (r *recvRing) nextSlot(slot uint16) uint16 {
	return r.slotIndex(Tag(r.slot(slot)[0][0].Get() >> 32))
}

type srqWriter struct {
	recvRing
	head, tail uint16
}

// NewSRQWriter returns the driver side of an SRQ. l.HeaderUnits must be at least 1.
func (l RecvLayout) NewSRQWriter(r Ring) SRQWriter {
	s := &srqWriter{recvRing: l.newRing(r)}
	for i := 1; i < r.Slots; i++ {
		s.Free(Tag(i) * s.tagStep)
	}
	return s
}

func (s *srqWriter) Post(wrs []hw.RecvWR, ids []uint64) {
	for i := range wrs {
		s.put(s.head, wrs[i].SGL)
		ids[s.head] = wrs[i].ID
		s.head = s.nextSlot(s.head)
	}
	s.publish(len(wrs))
}

func (s *srqWriter) Free(tag Tag) (slot int) {
	link := tag
	if s.tagStep > 1 {
		link |= offsetLink
	}
	s.slot(s.tail)[0][0].Set(uint64(link) << 32)
	s.tail = s.slotIndex(tag)
	return int(s.tail)
}

// offsetLink is the flag bit of a link that holds a byte offset.
const offsetLink = 1

type srqReader struct {
	recvRing
	head uint16
}

// NewSRQReader returns the device side of an SRQ.
func (l RecvLayout) NewSRQReader(r Ring) RecvReader { return &srqReader{recvRing: l.newRing(r)} }

func (s *srqReader) Peek(dst []RecvWQE) int {
	dst = dst[:min(len(dst), s.Len())]
	for i, index := 0, s.head; i < len(dst); i, index = i+1, s.nextSlot(index) {
		dst[i].Segment, dst[i].Tag = s.slot(index)[s.header].Data(), Tag(index)*s.tagStep
	}
	return len(dst)
}

func (s *srqReader) Consume(n int) {
	for range n {
		s.head = s.nextSlot(s.head)
	}
	s.counter += uint16(n)
}
