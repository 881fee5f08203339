package engine_test

import (
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestAlarmFiresOnceAndNeverEarly(t *testing.T) {
	for _, cfg := range []engine.Config{{}, {Spin: -1}, {Pollers: 3}} {
		e := enginetest.Open(t, cfg)
		fireTimes := make(chan time.Time, 1)
		alarm := assert.Must(e.NewAlarm(func() { fireTimes <- time.Now() }))(t)
		for _, delay := range []time.Duration{-time.Hour, 0, 50 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
			alarm.Set(time.Now().Add(time.Hour))
			deadline := time.Now().Add(delay)
			alarm.Set(deadline)
			if fired := assert.Receive(t, "the alarm", fireTimes); fired.Before(deadline) {
				t.Errorf("the alarm fired %v early", deadline.Sub(fired))
			}
		}
		enginetest.Close(t, e)
		assert.Equal(t, "further callbacks", len(fireTimes), 0)
		assert.Error(t, assert.Err(e.NewAlarm(func() {})), hw.ErrClosed, "engine")
	}
}

func TestClosedAlarmDoesNotFire(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	closed := assert.Must(e.NewAlarm(func() { t.Error("the closed alarm fired") }))(t)
	closed.Close()
	closed.Close()
	closed.Set(time.Now())

	fired := make(chan struct{})
	assert.Must(e.NewAlarm(func() { close(fired) }))(t).Set(time.Now().Add(5 * time.Millisecond))
	assert.Receive(t, "the other alarm", fired)
}
