// Package reftable is the reference-counted table behind a port's GIDs, P_Keys,
// MACs and VLANs.
package reftable

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

// A Table holds values at stable indexes. A value remains while the port owns it (SetOwned)
// or a user holds a reference to it (Add). The zero value of T marks a free slot.
type Table[T comparable] struct {
	Name string
	Size int
	// Open, if set, is called before a value is inserted. An error rejects the value.
	Open func(T) error
	// Close, if set, is called after a value has been removed.
	Close func(T)
	// Commit, if set, is called with the whole table after each change. If it fails, the
	// change is rolled back.
	Commit func([]T) error

	// Class, if set, groups the values that can replace each other: see findFreeIndex.
	Class func(T) int

	slots []slot[T]
}

type slot[T comparable] struct {
	value T
	refs  int
	owned bool
	// previous is the last value of a free slot.
	previous T
}

func (s *slot[T]) used() bool { return s.owned || s.refs > 0 }

// Index returns the index of v, or -1.
func (t *Table[T]) Index(v T) int {
	for i := range t.slots {
		if s := &t.slots[i]; s.value == v && s.used() {
			return i
		}
	}
	return -1
}

// Values returns a copy of the table, up to the last slot that was ever in use.
// Its length never decreases, so a valid index stays in range.
func (t *Table[T]) Values() (values []T) {
	for _, s := range t.slots {
		values = append(values, s.value)
	}
	return values
}

// Add acquires a reference to v and returns its index.
func (t *Table[T]) Add(v T) (int, error) {
	i, err := t.findOrInsert(v)
	if err == nil {
		t.slots[i].refs++
	}
	return i, err
}

// Remove releases a reference that Add acquired.
func (t *Table[T]) Remove(v T) error {
	i := t.Index(v)
	if i < 0 || t.slots[i].refs == 0 {
		return fmt.Errorf("%w: %s %v was not registered", hw.ErrInvalid, t.Name, v)
	}
	s := t.slots[i]
	s.refs--
	return t.releaseSlot(i, s)
}

// SetOwned replaces the port's own entries with values. New ones are inserted in order,
// and a rejected one does not prevent the others.
func (t *Table[T]) SetOwned(values ...T) (err error) {
	for i := range t.slots {
		if s := t.slots[i]; s.owned && !slices.Contains(values, s.value) {
			s.owned = false
			err = errors.Join(err, t.releaseSlot(i, s))
		}
	}
	for _, v := range values {
		if i, insertErr := t.findOrInsert(v); insertErr != nil {
			err = errors.Join(err, insertErr)
		} else {
			t.slots[i].owned = true
		}
	}
	return err
}

// MoveToFront swaps v, if it is in the table, with the entry at index 0.
func (t *Table[T]) MoveToFront(v T) error {
	i := t.Index(v)
	if i <= 0 {
		return nil
	}
	next := slices.Clone(t.slots)
	next[0], next[i] = next[i], next[0]
	return t.commitSlots(next)
}

// commitSlots replaces t.slots with next, unless Commit fails.
func (t *Table[T]) commitSlots(next []slot[T]) error {
	old := t.slots
	if t.slots = next; t.Commit == nil {
		return nil
	}
	if err := t.Commit(t.Values()); err != nil {
		t.slots = old
		return fmt.Errorf("update the %s table: %w", t.Name, err)
	}
	return nil
}

// findOrInsert returns the index of v, and inserts v if it is absent.
func (t *Table[T]) findOrInsert(v T) (int, error) {
	i := t.Index(v)
	if i >= 0 {
		return i, nil
	}
	if i = t.findFreeIndex(v); i < 0 {
		return 0, fmt.Errorf("%w: cannot add %s %v: the table is full at %d entries; remove one", hw.ErrLimit, t.Name, v, t.Size)
	}
	if t.Open != nil {
		if err := t.Open(v); err != nil {
			return 0, err
		}
	}
	next := slices.Clone(t.slots)
	if i == len(next) {
		next = append(next, slot[T]{})
	}
	next[i].value = v
	err := t.commitSlots(next)
	if err != nil {
		t.close(v)
	}
	return i, err
}

// releaseSlot stores s, which has lost a reference or its owner, at index i. It frees the
// slot if s is unused.
func (t *Table[T]) releaseSlot(i int, s slot[T]) error {
	if s.used() {
		t.slots[i] = s
		return nil
	}
	next := slices.Clone(t.slots)
	next[i] = slot[T]{previous: s.value}
	err := t.commitSlots(next)
	if err == nil {
		t.close(s.value)
	}
	return err
}

// findFreeIndex returns the index for a new value v, or -1 if the table is full. In order
// of preference, that is the previous index of v, the lowest free index whose previous
// value has the class of v, an index that was never used, and any free index. So the
// addresses of a re-created interface regain their indexes, in whichever order they appear.
func (t *Table[T]) findFreeIndex(v T) int {
	find := func(match func(previous T) bool) int {
		return slices.IndexFunc(t.slots, func(s slot[T]) bool { return !s.used() && match(s.previous) })
	}
	if i := find(func(previous T) bool { return previous == v }); i >= 0 {
		return i
	}
	if i := find(func(previous T) bool { return t.Class == nil || t.Class(previous) == t.Class(v) }); i >= 0 {
		return i
	}
	if len(t.slots) < t.Size {
		return len(t.slots)
	}
	return find(func(T) bool { return true })
}

func (t *Table[T]) close(v T) {
	if t.Close != nil {
		t.Close(v)
	}
}
