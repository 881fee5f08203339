package formattest

import (
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

var (
	fullRecv  = hw.RecvWR{ID: 1, SGL: SGL(0, 8, 10, 2)}
	shortRecv = hw.RecvWR{ID: 2, SGL: SGL(5, 0, 0, 8)}
	emptyRecv = hw.RecvWR{ID: 3}
)

// consumeAndCheck consumes one WQE per element of wrs, checks that it matches, and returns the tags.
func consumeAndCheck(t *testing.T, reader format.RecvReader, wrs ...hw.RecvWR) (tags []format.Tag) {
	t.Helper()
	peeked := make([]format.RecvWQE, len(wrs)+1)
	assert.Equal(t, "receives", reader.Peek(peeked), len(wrs))
	for i, w := range peeked[:len(wrs)] {
		expected, list := toSegments(wrs[i].SGL), make([]format.Segment, format.MaxSegments)
		if list = list[:reader.List(w.Tag, list)]; !slices.Equal(list, expected) || len(expected) > 0 && w.Segment != expected[0] {
			t.Fatalf("actual %+v with the list %+v, expected %+v", w, list, expected)
		}
		tags = append(tags, w.Tag)
	}
	reader.Consume(len(wrs))
	assert.Equal(t, "receives left", reader.Len(), 0)
	return tags
}

// toTags converts receive counters or slot indexes to tags.
func (s Subject) toTags(r Ring, counters ...format.Tag) []format.Tag {
	for i := 0; s.TagIsOffset && i < len(counters); i++ {
		counters[i] = counters[i] * format.Tag(r.Stride) % format.Tag(r.Size())
	}
	return counters
}

// TestReceives compares a receive ring of four slots with ref.
func (s Subject) TestReceives(t *testing.T, ref Reference) {
	r := NewRing(s.RecvGeometry(4, 2), QPN)
	writer, reader := s.RecvWriter(r.Ring), s.RecvReader(r.Ring)
	wrs := []hw.RecvWR{fullRecv, shortRecv, emptyRecv}
	writer.Post(wrs)
	for i, name := range []string{"recv-full", "recv-short", "recv-empty"} {
		ref.Expect(t, name, r.Slot(i))
	}
	ref.Expect(t, "record/recv", r.Record)
	assert.Equal(t, "tags", consumeAndCheck(t, reader, wrs...), s.toTags(r, 0, 1, 2))

	writer.Post(wrs) // These wrap around the ring.
	assert.Equal(t, "tags", consumeAndCheck(t, reader, wrs...), s.toTags(r, 3, 4, 5))
}

// TestSRQ compares an SRQ with ref, and checks the order in which it reuses slots.
func (s Subject) TestSRQ(t *testing.T, ref Reference) {
	r := NewRing(s.SRQGeometry(3, 2), QPN)
	writer, reader := s.SRQWriter(r.Ring), s.SRQReader(r.Ring)
	ids := make([]uint64, r.Slots)
	wrs := []hw.RecvWR{shortRecv, fullRecv, emptyRecv}
	writer.Post(wrs, ids)
	ref.Expect(t, "srq-first", r.Slot(0))
	ref.Expect(t, "srq-second", r.Slot(1))
	ref.Expect(t, "record/srq", r.Record)
	assert.Equal(t, "tags", consumeAndCheck(t, reader, wrs...), s.toTags(r, 0, 1, 2))

	// Slots are reused in the order in which they were freed, after the spare tail slot.
	for _, tag := range s.toTags(r, 2, 0, 1) {
		writer.Free(tag)
	}
	writer.Post(wrs, ids)
	assert.Equal(t, "tags", consumeAndCheck(t, reader, wrs...), s.toTags(r, 3, 2, 0))
	assert.Equal(t, "IDs", []uint64{ids[3], ids[2], ids[0]}, []uint64{shortRecv.ID, fullRecv.ID, emptyRecv.ID})
}
