package hca

import (
	"math/bits"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/recovery"
)

// A captureQueue holds frames until the next poll passes them to the application's
// callback, so that a post never runs application code. The send window and the queue
// depths bound its size.
type captureQueue struct {
	data       []byte
	frames     []capturedFrame
	panicCount uint
}

type capturedFrame struct {
	callback  func(hw.LinkLayer, []byte)
	linkLayer hw.LinkLayer
	length    int
}

// deferCapture returns a function that queues a copy of each frame for callback.
func (h *HCA) deferCapture(callback func(hw.LinkLayer, []byte)) func(hw.LinkLayer, []byte) {
	if callback == nil {
		return nil
	}
	return func(linkLayer hw.LinkLayer, frame []byte) {
		queue := &h.captured
		queue.data = append(queue.data, frame...)
		queue.frames = append(queue.frames, capturedFrame{callback, linkLayer, len(frame)})
		h.wakePoller()
	}
}

func (h *HCA) deliverCaptured() {
	queue := &h.captured
	data := queue.data
	for _, frame := range queue.frames {
		h.callCapture(frame, data[:frame.length:frame.length])
		data = data[frame.length:]
	}
	queue.data, queue.frames = queue.data[:0], queue.frames[:0]
}

// callCapture recovers a panic of the callback, and logs the 1st, 2nd, 4th and so on.
func (h *HCA) callCapture(frame capturedFrame, data []byte) {
	defer func() {
		if reason := recover(); reason != nil {
			if h.captured.panicCount++; bits.OnesCount(h.captured.panicCount) == 1 {
				recovery.LogPanic(h.Logger, "Config.Capture panicked", reason, "count", h.captured.panicCount)
			}
		}
	}()
	frame.callback(frame.linkLayer, data)
}
