package eth

// A loopbackQueue holds the frames that a port sends to itself, each prefixed with its
// length. It is double-buffered, so that a popped frame stays valid while its delivery
// pushes more.
type loopbackQueue struct {
	reading, writing []byte
	readOffset       int
}

func (l *loopbackQueue) empty() bool { return l.readOffset == len(l.reading) && len(l.writing) == 0 }

// push appends a copy of frame, unless limit bytes are queued.
func (l *loopbackQueue) push(frame []byte, limit int) bool {
	if len(l.writing) >= limit {
		return false
	}
	l.writing = append(native.AppendUint16(l.writing, uint16(len(frame))), frame...)
	return true
}

// pop returns the oldest frame, which is valid until the next pop. The queue must not be empty.
func (l *loopbackQueue) pop() []byte {
	if l.readOffset == len(l.reading) {
		l.reading, l.writing, l.readOffset = l.writing, l.reading[:0], 0
	}
	start := l.readOffset + 2
	l.readOffset = start + int(native.Uint16(l.reading[l.readOffset:]))
	return l.reading[start:l.readOffset]
}
