package transport

// All of these are packet counts.
const (
	minWindow     = 2
	minShare      = 8 // lower bound of a QP's share of window.capacity
	initialWindow = 64
	maxWindow     = 512
	maxReadChunk  = 64
)

// A window is the congestion window: how many packets may be unacknowledged, including
// read responses. It halves on loss or congestion, and grows as TCP's does.
type window struct {
	size        int
	capacity    int         // packets that fit in the receiver's buffer
	limit       int         // upper bound of size
	threshold   int         // slow-start threshold: below it, size doubles each round trip
	ackedCount  int         // packets acknowledged since size last grew above threshold
	recoveryEnd packetIndex // sentEnd when size last shrank
}

func newWindow(capacity int) window {
	limit := min(max(capacity, minWindow), maxWindow)
	return window{size: min(initialWindow, limit), capacity: capacity, limit: limit, threshold: limit}
}

// effectiveSize returns the size while senderCount QPs of the port are sending. They
// share the capacity, since they may all be sending to one port.
func (w *window) effectiveSize(senderCount int) int {
	return min(w.size, max(w.capacity/max(senderCount, 1), minShare))
}

// readChunkSize returns the maximum number of response packets per read request. A
// responder sends them in one burst, so a long read is paced by requesting it in chunks.
func (w *window) readChunkSize() int { return min(w.limit/2, maxReadChunk) }

func (w *window) grow(ackedCount int) {
	if w.size < w.threshold {
		w.size = min(w.size+ackedCount, w.threshold)
		return
	}
	w.ackedCount += ackedCount
	w.size, w.ackedCount = min(w.size+w.ackedCount/w.size, w.limit), w.ackedCount%w.size
}

// halve halves the size, at most once for the packets that were in flight together.
func (w *window) halve(unacked, sentEnd packetIndex) {
	if unacked >= w.recoveryEnd && unacked < sentEnd {
		w.size = max(w.size/2, minWindow)
		w.threshold, w.ackedCount, w.recoveryEnd = w.size, 0, sentEnd
	}
}

// collapse restarts slow start from minWindow, after a timeout or an RNR NAK.
func (w *window) collapse(unacked, sentEnd packetIndex) {
	w.halve(unacked, sentEnd)
	w.size = minWindow
}
