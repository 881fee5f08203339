package stream

import (
	"github.com/dpeng/dpeng/internal/fifo"
)

// A slot is one posted work request.
type slot struct {
	call   *call
	length int
}

// A callQueue holds a connection's reads, writes and atomics in FIFO order.
type callQueue struct {
	queue                       fifo.Queue[*call] // an entry is nil if its call was removed
	dequeueCount                uint64
	slots                       []slot
	atomicResults               []byte // the result of each slot's atomic
	postedCount, completedCount uint64 // in work requests
	postedBytes                 int
	chunkSize                   int
	postedLimit                 int
	free                        []*call
}

func (s *callQueue) allocate() *call {
	last := len(s.free) - 1
	if last < 0 {
		return &call{signal: newSignal()}
	}
	k := s.free[last]
	s.free = s.free[:last]
	k.postedLength, k.finished, k.returned, k.original, k.err = 0, false, false, 0, nil
	return k
}

func (s *callQueue) inflightCount() int { return int(s.postedCount - s.completedCount) }

// peek returns the oldest queued call, or nil.
func (s *callQueue) peek() *call {
	for ; s.queue.Len() > 0; s.queue.Drop() {
		if k := *s.queue.At(0); k != nil {
			return k
		}
		s.dequeueCount++
	}
	return nil
}

// dequeue keeps any further chunk of k from being posted.
func (s *callQueue) dequeue(k *call) {
	if k.queued {
		k.queued = false
		*s.queue.At(int(k.position - s.dequeueCount)) = nil
	}
}

func (s *callQueue) atomicResult(index uint64) []byte {
	return s.atomicResults[index*wordSize:][:wordSize]
}
