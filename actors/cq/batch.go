package cq

import (
	"iter"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
)

// A Batch is the message, sent as a pointer, that delivers one or more completions to a
// subscriber. A run-to-completion subscriber borrows the batch until Receive returns.
// Any other subscriber owns it, and receives a [Receipt] after each batch.
type Batch struct {
	// CQ is the source of the completions.
	CQ *CQ

	completions []hw.Completion
	firstIndex  int // index of the batch's first completion; above 0 only in a remainder
	// The index of the first unconsumed completion: nextIndex in a borrowed batch, and
	// sharedIndex in an owned one, where the CQ may reclaim completions concurrently.
	nextIndex   int
	sharedIndex *atomic.Int64
}

// Len returns the number of completions in the batch, including consumed ones.
func (b *Batch) Len() int { return len(b.completions) - b.firstIndex }

// Next consumes and returns the oldest unconsumed completion, or returns nil. If Receive
// panics, the unconsumed completions are redelivered in the next batch.
func (b *Batch) Next() *hw.Completion {
	i := b.nextIndex
	if b.sharedIndex == nil {
		b.nextIndex++
	} else {
		i = int(b.sharedIndex.Inc()) - 1
	}
	if i >= len(b.completions) {
		return nil
	}
	return &b.completions[i]
}

// All calls Next until it returns nil. Unlike Next, a loop over All allocates where
// the compiler does not inline it, as in a closure that a small function returns.
func (b *Batch) All() iter.Seq[*hw.Completion] {
	return func(yield func(*hw.Completion) bool) {
		for c := b.Next(); c != nil && yield(c); {
			c = b.Next()
		}
	}
}

// remainder returns a batch of the unconsumed completions of the owned batch b. The two
// share one index, because b may still be in the subscriber's mailbox.
func (b *Batch) remainder() *Batch {
	return &Batch{CQ: b.CQ, completions: b.completions, firstIndex: min(int(b.sharedIndex.Load()), len(b.completions)), sharedIndex: b.sharedIndex}
}

// reclaim consumes and returns all unconsumed completions.
func (b *Batch) reclaim() []hw.Completion {
	i := b.nextIndex
	if b.sharedIndex != nil {
		i = int(b.sharedIndex.Swap(int64(len(b.completions))))
	}
	return b.completions[min(i, len(b.completions)):]
}
