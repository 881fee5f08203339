// Package readyset provides a hierarchical bitmap with which a poller finds the few ready
// objects among many.
package readyset

import (
	"math/bits"
	"sync/atomic"
)

// Capacity is the number of indexes in a [Set].
const Capacity = 1 << 16

// A Set is a lock-free set of integers below Capacity. The cost of listing it depends on
// the number of members, not on Capacity. The zero value is empty.
type Set struct {
	top    atomic.Uint64 // bit i: groups[i] may be non-zero
	groups [Capacity / 64 / 64]atomic.Uint64
	leaves [Capacity / 64]atomic.Uint64
}

// Add puts i in the set.
func (s *Set) Add(i int) {
	s.leaves[i/64].Or(bit(i))
	s.groups[i/64/64].Or(bit(i / 64))
	s.top.Or(bit(i / 64 / 64))
}

// Remove removes i from the set. While it runs, AppendTo may miss other members.
func (s *Set) Remove(i int) {
	leaf, group := &s.leaves[i/64], &s.groups[i/64/64]
	leaf.And(^bit(i))
	clearSummaryIfEmpty(leaf, group, bit(i/64))
	clearSummaryIfEmpty(group, &s.top, bit(i/64/64))
}

// clearSummaryIfEmpty clears mask in parent if child is zero.
func clearSummaryIfEmpty(child, parent *atomic.Uint64, mask uint64) {
	if child.Load() != 0 {
		return
	}
	parent.And(^mask)
	if child.Load() != 0 { // A concurrent Add set a bit.
		parent.Or(mask)
	}
}

// AppendTo appends the members to list, in ascending order.
func (s *Set) AppendTo(list []int) []int {
	for top := s.top.Load(); top != 0; top &= top - 1 {
		g := bits.TrailingZeros64(top)
		for group := s.groups[g].Load(); group != 0; group &= group - 1 {
			l := g*64 + bits.TrailingZeros64(group)
			for leaf := s.leaves[l].Load(); leaf != 0; leaf &= leaf - 1 {
				list = append(list, l*64+bits.TrailingZeros64(leaf))
			}
		}
	}
	return list
}

func bit(i int) uint64 { return 1 << (i & 63) }
