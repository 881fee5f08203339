// Package mpsc provides an intrusive lock-free queue from many producers to one consumer.
package mpsc

import "sync/atomic"

// A Node carries one value through a [Queue]. Its owner provides it, so the
// queue never allocates, and may use it again once it has been popped.
type Node[T any] struct {
	Value T
	next  *Node[T]
}

// A Queue is a lock-free FIFO queue for any number of producers and one consumer at a time.
// The zero value is empty.
//
// Producers push onto a stack, which the consumer detaches and reverses. A stalled producer
// therefore never hides another's node.
type Queue[T any] struct {
	pushed   atomic.Pointer[Node[T]] // newest first
	detached *Node[T]                // oldest first; accessed only by the consumer
}

// Push adds n. Any goroutine may call it.
func (q *Queue[T]) Push(n *Node[T]) {
	for {
		n.next = q.pushed.Load()
		if q.pushed.CompareAndSwap(n.next, n) {
			return
		}
	}
}

// HasPending reports whether a node was pushed that Pop has not yet detached. Any goroutine
// may call it.
func (q *Queue[T]) HasPending() bool { return q.pushed.Load() != nil }

// Pop removes the oldest node, or returns nil. Only the consumer may call it.
func (q *Queue[T]) Pop() *Node[T] {
	if q.detached == nil {
		if !q.HasPending() {
			return nil
		}
		for n := q.pushed.Swap(nil); n != nil; {
			n.next, q.detached, n = q.detached, n, n.next
		}
	}
	n := q.detached
	q.detached, n.next = n.next, nil
	return n
}
