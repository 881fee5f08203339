package report

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dpeng/dpeng/bench/hlog"
)

const (
	maxSeries = 256 // tags in a log
	maxPoints = 600 // in the timeline of a series
)

// timelinePercentiles are the percentiles that are plotted over time.
var timelinePercentiles = [...]struct {
	name    string
	percent float64
}{{"max", 100}, {"p99.9", 99.9}, {"p99", 99}, {"p50", 50}}

// A logSummary summarizes an HDR log in memory that does not grow with the log's length.
type logSummary struct {
	Name          string
	IntervalCount int
	Start         time.Time
	Warning       error
	series        orderedMap[string, series]
}

// A series aggregates the intervals that have the same tag.
type series struct {
	tag     string
	samples *hdrhistogram.PackedHistogram
	points  []point
	stride  int // intervals per point
}

// A point aggregates consecutive intervals. It keeps the maximum of each percentile
// rather than the mean, so that a stall remains visible.
type point struct {
	end           time.Time
	intervalCount int
	maxima        [len(timelinePercentiles)]time.Duration
}

func readLog(name string, r io.Reader) (*logSummary, error) {
	l := &logSummary{Name: name}
	for interval, err := range hlog.Read(r) {
		switch {
		case errors.Is(err, hlog.ErrTruncated):
			l.Warning = err
		case err != nil:
			return nil, err
		default:
			if err := l.addInterval(interval); err != nil {
				return nil, err
			}
		}
	}
	return l, nil
}

func (l *logSummary) addInterval(interval hlog.Interval) error {
	if l.IntervalCount++; l.IntervalCount == 1 || interval.Start.Before(l.Start) {
		l.Start = interval.Start
	}
	if interval.Samples.TotalCount() == 0 {
		return nil
	}
	s := l.series.getOrInsert(interval.Tag, series{tag: interval.Tag, stride: 1})
	if len(l.series.values) > maxSeries {
		return fmt.Errorf("interval %d: tag count exceeds the limit of %d", l.IntervalCount, maxSeries)
	}
	if s.samples == nil {
		s.samples = hlog.NewPacked()
	}
	if s.samples.Merge(interval.Samples) > 0 {
		return fmt.Errorf("interval %d: the total sample count overflows", l.IntervalCount)
	}
	p := point{end: interval.End, intervalCount: 1}
	for i, t := range timelinePercentiles {
		p.maxima[i] = hlog.Percentile(interval.Samples, t.percent)
	}
	s.appendPoint(p)
	return nil
}

// appendPoint merges p into the last point if that has fewer than s.stride intervals,
// and otherwise appends it. At maxPoints it merges adjacent points and doubles s.stride.
func (s *series) appendPoint(p point) {
	if last := len(s.points) - 1; last >= 0 && s.points[last].intervalCount < s.stride {
		s.points[last] = s.points[last].merge(p)
		return
	}
	if len(s.points) == maxPoints {
		for i := range maxPoints / 2 {
			s.points[i] = s.points[2*i].merge(s.points[2*i+1])
		}
		s.points, s.stride = s.points[:maxPoints/2], 2*s.stride
	}
	s.points = append(s.points, p)
}

func (p point) merge(next point) point {
	next.intervalCount += p.intervalCount
	for i := range next.maxima {
		next.maxima[i] = max(p.maxima[i], next.maxima[i])
	}
	return next
}
