package stream

// A cancelableMutex is a mutex whose lock can be canceled. The channel holds a token while
// it is unlocked.
type cancelableMutex chan struct{}

func newCancelableMutex() cancelableMutex {
	m := make(cancelableMutex, 1)
	m.unlock()
	return m
}

// lock returns false, without locking, if cancel is closed first.
func (m cancelableMutex) lock(cancel <-chan struct{}) bool {
	select {
	case <-m:
		return true
	default:
		return receiveOrCancel(m, cancel)
	}
}

func (m cancelableMutex) unlock() { m <- struct{}{} }
