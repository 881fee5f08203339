package hca

import (
	"container/heap"
	"time"

	"go.uber.org/atomic"
)

// A Timer calls Fire from the HCA's polling, with the lock held.
type Timer struct {
	Fire func()

	when         time.Duration
	heapPosition int // 1 + the index in the heap; 0 if stopped
}

// Running reports whether the timer will fire.
func (t *Timer) Running() bool { return t.heapPosition != 0 }

// When returns the time at which a running timer fires.
func (t *Timer) When() time.Duration { return t.when }

// stepsPerClockRead is the number of steps between reads of the clock, which costs about as
// much as a small message.
const stepsPerClockRead = 256

type timers struct {
	now       func() time.Duration
	simulated bool
	heap      timerHeap
	steps     uint

	// alarm wakes a program that sleeps, and forces a clock read in one that polls rarely.
	alarm      *time.Timer
	alarmAt    time.Duration // 0 if not set
	alarmFired atomic.Bool
}

// Now returns the time since the HCA was created.
func (h *HCA) Now() time.Duration { return h.timers.now() }

// StartTimer makes t fire after d, whether or not it was running.
func (h *HCA) StartTimer(t *Timer, d time.Duration) {
	h.StopTimer(t)
	now := h.Now()
	t.when = now + d
	heap.Push(&h.timers.heap, t)
	h.setAlarm(now)
}

// StopTimer cancels t.
func (h *HCA) StopTimer(t *Timer) {
	if t.Running() {
		heap.Remove(&h.timers.heap, t.heapPosition-1)
	}
}

// A FlushTimer finishes work that was deferred to the next poll, in case there is none.
// Fire is the only work that the HCA does outside a caller's goroutine. It is called with
// the lock held, whether or not there was a poll.
type FlushTimer struct {
	Fire func()

	timer *time.Timer
	armed bool
}

// ArmFlushTimer makes t fire after d, unless it is armed already. It fires neither on a
// closed HCA nor on a simulated one, whose time passes only between polls.
func (h *HCA) ArmFlushTimer(t *FlushTimer, d time.Duration) {
	if t.armed || h.timers.simulated {
		return
	}
	if t.armed = true; t.timer != nil {
		t.timer.Reset(d)
		return
	}
	t.timer = time.AfterFunc(d, func() {
		h.Lock()
		defer h.Unlock()
		if t.armed = false; !h.closed {
			t.Fire()
		}
	})
}

// setAlarm ensures that the alarm fires no later than the earliest timer.
func (h *HCA) setAlarm(now time.Duration) {
	ts := &h.timers
	if len(ts.heap) == 0 || ts.simulated || ts.alarmAt > now && ts.alarmAt <= ts.heap[0].when {
		return
	}
	ts.alarmAt = ts.heap[0].when
	if ts.alarm == nil {
		ts.alarm = time.AfterFunc(ts.alarmAt-now, func() {
			ts.alarmFired.Store(true)
			h.Wake()
		})
		return
	}
	ts.alarm.Reset(ts.alarmAt - now)
}

// shouldReadClock reports whether this step must check for expired timers.
func (ts *timers) shouldReadClock() bool {
	ts.steps++
	return ts.steps%stepsPerClockRead == 0 || ts.alarmFired.Load() || ts.simulated
}

func (h *HCA) fireExpiredTimers() {
	ts := &h.timers
	ts.alarmFired.Store(false)
	now := h.Now()
	for len(ts.heap) > 0 && ts.heap[0].when <= now {
		heap.Pop(&ts.heap).(*Timer).Fire()
	}
	h.setAlarm(now)
}

func (ts *timers) stop() {
	if ts.alarm != nil {
		ts.alarm.Stop()
	}
}

// timerHeap implements [heap.Interface], earliest first.
type timerHeap []*Timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].when < h[j].when }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapPosition, h[j].heapPosition = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	t := x.(*Timer)
	*h = append(*h, t)
	t.heapPosition = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.heapPosition = nil, 0
	*h = (*h)[:last]
	return t
}
