package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"gonum.org/v1/plot/plotter"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
)

// clampForLogAxis returns d in nanoseconds, at least 1: a logarithmic axis cannot show 0.
func clampForLogAxis(d time.Duration) float64 { return float64(max(d, 1)) }

// computePercentileCurve returns latency against the number of nines, up to the highest
// percentile that the sample count resolves.
func computePercentileCurve(h hlog.Histogram) plotter.XYs {
	const steps = 120
	points, maxNines := make(plotter.XYs, steps+1), math.Log10(float64(max(h.TotalCount(), 2)))
	for i := range points {
		nines := maxNines * float64(i) / steps
		points[i] = plotter.XY{X: nines, Y: clampForLogAxis(hlog.Percentile(h, 100-100*math.Pow(10, -nines)))}
	}
	points[steps].Y = clampForLogAxis(time.Duration(h.Max()))
	return points
}

// formatCurveName returns label, prefixed by the name of source if there are several runs.
func (r *report) formatCurveName(source run, label string) string {
	if len(r.runs) > 1 {
		label = source.Name + " " + label
	}
	return cmp.Or(strings.TrimSpace(label), source.Name)
}

// buildPercentileCharts returns a chart for each test, and one for each log.
func (r *report) buildPercentileCharts() []*chart {
	var byTest orderedMap[bench.Test, chart]
	for _, run := range r.runs {
		for _, result := range run.Results {
			samples, _ := hlog.Decode(result.Histogram) // bench.ReadReport has validated it.
			c := byTest.getOrInsert(result.Test, chart{Title: string(result.Test), Note: describeSample(result.Test), x: percentileAxis, y: latencyAxis})
			c.Curves = append(c.Curves, curve{r.formatCurveName(run, formatSize(result.Size)+result.Variant()), computePercentileCurve(samples)})
		}
	}
	charts := byTest.values
	for _, l := range r.logs {
		c := &chart{Title: l.Name, Note: "all intervals", x: percentileAxis, y: latencyAxis}
		for _, s := range l.series.values {
			c.Curves = append(c.Curves, curve{cmp.Or(s.tag, "untagged"), computePercentileCurve(s.samples)})
		}
		if len(c.Curves) > 0 {
			charts = append(charts, c)
		}
	}
	return charts
}

func describeSample(test bench.Test) string {
	switch {
	case !test.IsLatency():
		return "time to completion"
	case test == bench.SendLat || test == bench.WriteLat:
		return "half a round trip"
	}
	return "a round trip"
}

// A metric is a result field that is plotted against the message size.
type metric struct {
	isLatency bool // applies to latency tests instead of bandwidth tests
	y         axis
	getValue  func(*bench.Result) float64
}

var metrics = []metric{
	{false, newLogAxis("messages", formatRate), func(r *bench.Result) float64 { return r.MsgsPerSec }},
	{false, newLogAxis("bandwidth", formatBandwidth), func(r *bench.Result) float64 { return r.BytesPerSec }},
	{true, newLogAxis("p50", formatNanos), func(r *bench.Result) float64 { return clampForLogAxis(r.P50) }},
	{true, newLogAxis("p99", formatNanos), func(r *bench.Result) float64 { return clampForLogAxis(r.P99) }},
}

// buildSizeCharts returns a chart for each metric of each test that ran at several sizes.
func (r *report) buildSizeCharts() (charts []*chart) {
	for _, test := range bench.Tests() {
		for _, f := range metrics {
			if f.isLatency != test.IsLatency() {
				continue
			}
			if curves := r.buildSizeCurves(test, f); curves != nil {
				charts = append(charts, &chart{Title: string(test), Note: f.y.label, Curves: curves, x: sizeAxis, y: f.y})
			}
		}
	}
	return charts
}

// buildSizeCurves returns one curve per file and variant of test, or nil if all its
// results have the same size.
func (r *report) buildSizeCurves(test bench.Test, f metric) (curves []curve) {
	var byName orderedMap[string, curve]
	sizes := map[int]bool{}
	for _, run := range r.runs {
		for _, result := range run.Results {
			if result.Test == test {
				name := r.formatCurveName(run, result.Variant())
				c := byName.getOrInsert(name, curve{Name: name})
				c.points, sizes[result.Size] = append(c.points, plotter.XY{X: float64(result.Size), Y: f.getValue(&result)}), true
			}
		}
	}
	if len(sizes) < 2 {
		return nil
	}
	for _, c := range byName.values {
		slices.SortStableFunc(c.points, func(a, b plotter.XY) int { return cmp.Compare(a.X, b.X) })
		curves = append(curves, *c)
	}
	return curves
}

// buildTimelineCharts returns a chart for each series of each log.
func (r *report) buildTimelineCharts() (charts []*chart) {
	for _, l := range r.logs {
		for _, s := range l.series.values {
			x, unit := newElapsedAxis(s.points[len(s.points)-1].end.Sub(l.Start).Seconds())
			c := &chart{Title: cmp.Or(s.tag, "untagged"), Note: l.Name, x: x, y: latencyAxis}
			if s.stride > 1 {
				c.Note += fmt.Sprintf(", the maximum of every %d intervals", s.stride)
			}
			for i, t := range timelinePercentiles {
				line := curve{Name: t.name}
				for _, p := range s.points {
					line.points = append(line.points, plotter.XY{X: p.end.Sub(l.Start).Seconds() / unit, Y: clampForLogAxis(p.maxima[i])})
				}
				c.Curves = append(c.Curves, line)
			}
			charts = append(charts, c)
		}
	}
	return charts
}
