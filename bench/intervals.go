package bench

import (
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
)

const (
	minInterval = 100 * time.Millisecond
	// intervalsPerRun limits the interval count of a long measurement. Intervals stay
	// in memory, because compressing one during the run would stall the test.
	intervalsPerRun = 1000
)

// A timeline divides the samples of a measurement into intervals.
type timeline struct {
	plannedDuration      time.Duration
	start, intervalStart time.Time
	intervals            []hlog.Interval
}

func newTimeline(planned time.Duration) *timeline {
	now := time.Now()
	return &timeline{plannedDuration: planned, start: now, intervalStart: now}
}

// isIntervalOver reports whether the current tick is the nearest to the interval's end.
func (t *timeline) isIntervalOver() bool {
	length := max(minInterval, max(t.plannedDuration, t.intervalStart.Sub(t.start))/intervalsPerRun)
	return time.Since(t.intervalStart)+tickInterval/2 >= length
}

// closeInterval moves w's samples to a new interval. It needs exclusive access to w.
func (t *timeline) closeInterval(w *worker) {
	now := time.Now()
	t.intervals = append(t.intervals, hlog.Interval{Start: t.intervalStart, End: now, Samples: hlog.Pack(w.samples)})
	t.intervalStart = now
	w.samples.Reset()
}
