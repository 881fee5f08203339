package hca

import "github.com/dpeng/dpeng/hw"

// maxEvents bounds the event queue of a program that never reads it. It allows two events
// for every QP.
const maxEvents = 2 * MaxQPs

// RaiseEvent queues an event.
func (h *HCA) RaiseEvent(kind hw.EventKind, num uint32) {
	if h.events.Len() >= maxEvents && kind != hw.EventCompletion {
		h.Logger.Warn("event dropped: nothing reads the device's events", "kind", kind, "num", num)
		return
	}
	h.events.Push(hw.Event{Kind: kind, Num: num})
	h.wakePoller()
}

// NextEvent implements [hw.Device].
func (h *HCA) NextEvent() hw.Event {
	if h.events.Len() == 0 {
		h.step()
		h.staged.publish()
	}
	switch {
	case h.events.Len() > 0:
		return h.events.Pop()
	case h.worked:
		h.worked = false
		return hw.Event{Kind: hw.EventProgress}
	default:
		return hw.Event{}
	}
}

// Notify implements [hw.Device].
func (h *HCA) Notify() <-chan struct{} {
	h.asleep = true
	pending := h.closed || h.events.Len() > 0 || h.ready.Len() > 0
	for _, link := range h.links {
		pending = pending || !link.Sleep()
	}
	if pending || len(h.captured.frames) > 0 {
		h.wakePoller()
	}
	return h.wake
}

// Asleep reports whether the program has stopped polling until it is woken.
func (h *HCA) Asleep() bool { return h.asleep }

// wakePoller wakes the goroutine that waits on Notify's channel, if there is one.
func (h *HCA) wakePoller() {
	if h.asleep {
		h.asleep = false
		h.Wake()
	}
}

// Wake signals Notify's channel. It needs no lock.
func (h *HCA) Wake() {
	select {
	case h.wake <- struct{}{}:
	default:
	}
}
