// Package fifo is a first-in, first-out queue for one goroutine. It allocates
// only to grow.
package fifo

// A Queue holds values in order of arrival. The zero value is empty.
type Queue[T any] struct {
	items      []T // its length is a power of two
	head, tail uint
}

// Len returns the number of values.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// At returns the value at index i from the front. The pointer is valid until the queue
// grows or drops that value.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+uint(i))&uint(len(q.items)-1)] }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) { *q.Add() = v }

// Add adds a zero value at the back, to be filled in place.
func (q *Queue[T]) Add() *T {
	n := q.Len()
	if n == len(q.items) {
		q.grow()
	}
	q.tail++
	return q.At(n)
}

// Pop removes and returns the value at the front. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	v := *q.At(0)
	q.Drop()
	return v
}

// Drop is Pop without the value.
func (q *Queue[T]) Drop() {
	var zero T
	*q.At(0) = zero
	q.head++
}

func (q *Queue[T]) grow() {
	n := q.Len()
	items := make([]T, max(2*n, 8))
	for i := range n {
		items[i] = *q.At(i)
	}
	q.items, q.head, q.tail = items, 0, uint(n)
}
