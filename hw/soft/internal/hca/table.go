package hca

import "iter"

// firstNumber excludes the reserved numbers: those of the special QPs, and the lkey that
// terminates an SGE list.
const firstNumber = 0x200

// A table assigns unpredictable numbers to objects, and finds an object in one probe: add
// generates random numbers until one maps to a free slot. Numbers that are distinct modulo
// the table's size remain so after it doubles.
type table[T any] struct {
	slots       []slot[T] // a power of two, at most half full
	count       int
	randomBelow func(n uint32) uint32 // a random number below n
	last        uint32                // the highest number; all ones is excluded, because it means multicast
}

type slot[T any] struct {
	num   uint32
	value *T
}

func newTable[T any](bits int, randomBelow func(uint32) uint32) table[T] {
	return table[T]{slots: make([]slot[T], 16), randomBelow: randomBelow, last: uint32(uint64(1)<<bits - 2)}
}

func (t *table[T]) slot(num uint32) *slot[T] { return &t.slots[int(num)&(len(t.slots)-1)] }

func (t *table[T]) get(num uint32) *T {
	if s := t.slot(num); s.num == num {
		return s.value
	}
	return nil
}

func (t *table[T]) add(value *T) uint32 {
	if t.count++; 2*t.count > len(t.slots) {
		old := t.slots
		t.slots = make([]slot[T], 2*len(old))
		for _, s := range old {
			if s.value != nil {
				*t.slot(s.num) = s
			}
		}
	}
	for {
		num := firstNumber + t.randomBelow(t.last-firstNumber+1)
		if s := t.slot(num); s.value == nil {
			*s = slot[T]{num, value}
			return num
		}
	}
}

func (t *table[T]) remove(num uint32) {
	*t.slot(num) = slot[T]{}
	t.count--
}

func (t *table[T]) all() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for _, s := range t.slots {
			if s.value != nil && !yield(s.value) {
				return
			}
		}
	}
}
