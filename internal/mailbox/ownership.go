package mailbox

import "sync"

// acquireSpinCount is how often Acquire retries before it blocks.
const acquireSpinCount = 200

var waiterPool = sync.Pool{New: func() any { return make(chan bool, 1) }}

// TryAcquire acquires ownership if the actor is idle. The caller may then use the actor's
// state as Receive does, and must call Release.
func (m *Mailbox) TryAcquire() bool {
	if !m.state.CompareAndSwap(stateIdle, stateRunning) {
		return false
	}
	if m.isSuspended {
		m.Release()
		return false
	}
	return true
}

// Acquire waits for ownership, behind the messages already queued. The owner must not
// call it. It returns false, without ownership, only after RejectWaiters.
func (m *Mailbox) Acquire() bool { return m.TryAcquire() || m.waitForOwnership() }

func (m *Mailbox) waitForOwnership() bool {
	for range acquireSpinCount {
		if m.state.Load() == stateIdle && m.TryAcquire() {
			return true
		}
	}
	m.mu.Lock()
	if m.rejectsWaiters {
		m.mu.Unlock()
		return false
	}
	waiter := waiterPool.Get().(chan bool)
	m.waiters.Push(waiter)
	m.mu.Unlock()

	// Concurrent waiters may be granted ownership by each other's envelopes. Every
	// envelope that can do so is still behind this goroutine's earlier messages.
	m.enqueue(&m.user, envelope{isWaiter: true})
	isOwner := <-waiter
	waiterPool.Put(waiter)
	return isOwner
}

// transferToWaiter passes ownership to the oldest waiter. It returns false if
// RejectWaiters has removed them all.
func (m *Mailbox) transferToWaiter() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiters.Len() == 0 {
		return false
	}
	m.state.Store(statePending)
	m.waiters.Pop() <- true
	return true
}

// RejectWaiters makes every current and future call of Acquire return false instead of
// blocking. An actor calls it before it stops: protoactor then runs the actor's watchers
// under its ownership, and they may call Acquire or need a lock that a waiter holds.
func (m *Mailbox) RejectWaiters() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rejectsWaiters = true
	for m.waiters.Len() > 0 {
		m.waiters.Pop() <- false
	}
}

// Defer runs callback after ownership has been released, so that callback may cause a call
// of Acquire. Deferred callbacks run one at a time, in order. Only the owner may call Defer.
func (m *Mailbox) Defer(callback func()) {
	m.hasDeferred = true
	m.mu.Lock()
	defer m.mu.Unlock()
	m.deferred.Push(callback)
}

// Release handles the messages that were queued meanwhile, and releases ownership.
func (m *Mailbox) Release() {
	if m.hasDeferred || !m.state.CompareAndSwap(stateRunning, stateIdle) {
		m.drainAndRelease(!m.isIsolated)
	}
}

// Isolate keeps Release from running queued messages and deferred callbacks on its
// caller's goroutine, because they may reach application code and the caller may hold
// application locks. A new goroutine runs them instead. Call Isolate before the actor's
// PID is shared.
func (m *Mailbox) Isolate() { m.isIsolated = true }

func (m *Mailbox) drainAndRelease(mayInvoke bool) {
	for {
		m.state.Store(stateRunning)
		switch {
		case !m.drain(mayInvoke):
			return
		case m.hasDeferred && !mayInvoke:
			go m.drainAndRelease(true)
			return
		case m.tryRelease():
			return
		}
	}
}

// tryRelease releases ownership and runs the deferred callbacks. It returns false, keeping
// ownership, if an envelope was queued since the last drain.
func (m *Mailbox) tryRelease() bool {
	if !m.hasDeferred {
		return m.state.CompareAndSwap(stateRunning, stateIdle)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hasDeferred = false
	if !m.state.CompareAndSwap(stateRunning, stateIdle) {
		m.hasDeferred = true
		return false
	}
	for m.readyCallbackCount = m.deferred.Len(); m.readyCallbackCount > 0 && !m.isRunningCallback; m.isRunningCallback = false {
		callback := m.deferred.Pop()
		m.readyCallbackCount--
		m.isRunningCallback = true
		m.mu.Unlock()
		callback()
		m.mu.Lock()
	}
	return true
}
