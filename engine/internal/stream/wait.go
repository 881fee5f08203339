package stream

import (
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/internal/engineapi"
)

// A single waiting goroutine polls the CQ itself, which avoids two passes through the Go
// scheduler. When several goroutines are runnable, waiters sleep instead, so that the
// others get the CPU and their requests share doorbells.
const (
	// contentionWindow is the number of waits that skip polling after contention.
	contentionWindow = 64
	// After maxConsecutivePolls waits that polled, one sleeps, so that a busy connection
	// does not starve other goroutines.
	maxConsecutivePolls = 64
	// maxBackoff is the maximum number of waits that skip polling after an unsuccessful
	// poll.
	maxBackoff = 256
)

// These counters are global because all connections share the Go scheduler.
var (
	runnableCount      atomic.Int32 // goroutines that were woken, and have not run yet
	contendedWaitCount atomic.Int32 // upcoming waits that skip polling; set whenever runnableCount exceeds 1
)

// A waitPolicy decides whether a connection's goroutines poll before they sleep.
type waitPolicy struct {
	wokenCount           int // this connection's part of runnableCount
	consecutivePollCount int
	skipCount            int // upcoming waits that skip polling
	backoff              int // the skipCount after the next unsuccessful poll
}

// shouldPoll reports whether the current wait polls.
func (w *waitPolicy) shouldPoll() bool {
	switch {
	case contendedWaitCount.Load() > 0:
		contendedWaitCount.Dec()
	case w.skipCount > 0:
		w.skipCount--
	case runnableCount.Load() == 0 && w.consecutivePollCount < maxConsecutivePolls:
		w.consecutivePollCount++
		return true
	}
	w.consecutivePollCount = 0
	return false
}

// recordPollResult halves the backoff if polling ended the wait, and otherwise doubles it.
func (w *waitPolicy) recordPollResult(succeeded bool) {
	if succeeded {
		w.backoff /= 2
	} else {
		w.skipCount, w.backoff = w.backoff, min(2*w.backoff+1, maxBackoff)
	}
}

// A signal is a condition variable for a single waiter. Its wait can be canceled.
type signal struct {
	notified atomic.Bool
	sleeping bool // guarded by Conn.mu
	wakeup   chan struct{}
}

func newSignal() signal { return signal{wakeup: make(chan struct{}, 1)} }

// notify wakes the goroutine that waits for s, if there is one.
func (c *Conn) notify(s *signal) {
	if !s.notified.Load() {
		s.notified.Store(true)
	}
	if !s.sleeping {
		return
	}
	s.sleeping = false
	c.waitPolicy.wokenCount++
	if runnableCount.Inc() > 1 {
		contendedWaitCount.Store(contentionWindow)
	}
	s.wakeup <- struct{}{}
	c.conn.SendCQ.Yield()
}

// wait releases c.mu until s is notified. It returns false if cancel is closed first.
func (c *Conn) wait(s *signal, cancel <-chan struct{}) bool {
	s.notified.Store(false)
	if c.waitPolicy.shouldPoll() {
		c.mu.Unlock()
		engineapi.PollUntil(c.conn.SendCQ, func() bool { return s.notified.Load() || runnableCount.Load() > 0 })
		c.mu.Lock()
		if c.waitPolicy.recordPollResult(s.notified.Load()); s.notified.Load() {
			return true
		}
	}

	s.sleeping = true
	c.mu.Unlock()
	received := receiveOrCancel(s.wakeup, cancel)
	c.mu.Lock()
	if s.sleeping {
		s.sleeping = false
		return false
	}
	if !received {
		<-s.wakeup
	}
	runnableCount.Dec()
	if c.waitPolicy.wokenCount--; c.waitPolicy.wokenCount == 0 {
		c.post() // Post the requests that earlier goroutines deferred: see execute.
	}
	return true
}

func receiveOrCancel(channel, cancel <-chan struct{}) (received bool) {
	if cancel == nil {
		<-channel
		return true
	}
	select {
	case <-channel:
		return true
	case <-cancel:
		return false
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
