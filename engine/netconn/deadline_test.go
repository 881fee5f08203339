package netconn

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// isClosedAfter advances the virtual clock by d, and reports whether channel is closed.
func isClosedAfter(d time.Duration, channel <-chan struct{}) bool {
	time.Sleep(d)
	synctest.Wait()
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// A blocked call holds the channel that it obtained before the deadline was changed.
func TestChangedDeadlineAppliesToBlockedCall(t *testing.T) {
	for name, timeout := range map[string]time.Duration{"shortened": time.Second, "extended": time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var d deadline
				d.set(time.Now().Add(time.Minute))
				done := d.done()
				d.set(time.Now().Add(timeout))
				assert.Equal(t, "expired early", isClosedAfter(timeout-1, done), false)
				assert.Equal(t, "expired on time", isClosedAfter(1, done), true)
			})
		})
	}
}

func TestClearedDeadlineNeverExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d deadline
		d.set(time.Now().Add(time.Second))
		d.set(time.Time{})
		assert.Equal(t, "expired", isClosedAfter(time.Hour, d.done()), false)
	})
}

func TestExpiredDeadlineCanBeSetAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d deadline
		d.set(time.Now().Add(-time.Second))
		assert.Equal(t, "a past deadline expired", isClosedAfter(0, d.done()), true)
		d.set(time.Now().Add(time.Second))
		assert.Equal(t, "expired early", isClosedAfter(time.Second-1, d.done()), false)
		assert.Equal(t, "expired on time", isClosedAfter(1, d.done()), true)
	})
}
