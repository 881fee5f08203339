package report

import (
	"math"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
)

// An axis is the label, scale and tick generator of a chart's X or Y axis.
type axis struct {
	label         string
	isLogarithmic bool
	// fit extends the data range [low, high] to round bounds, and returns their ticks.
	fit func(low, high float64) (from, to float64, ticks []plot.Tick)
}

const maxTicks = 8

// newLogAxis returns a base-10 logarithmic axis whose ticks are labelled by format.
func newLogAxis(label string, format func(float64) string) axis {
	return axis{label, true, func(low, high float64) (from, to float64, ticks []plot.Tick) {
		steps := []float64{1}
		if high/low < 150 {
			steps = []float64{1, 2, 5}
		}
		for power := math.Floor(math.Log10(low)) - 1; to <= high; power++ {
			for _, step := range steps {
				if v := step * math.Pow(10, power); to <= high {
					if v < low {
						from, ticks = v, nil
					}
					to, ticks = v, append(ticks, plot.Tick{Value: v, Label: format(v)})
				}
			}
		}
		return from, to, ticks
	}}
}

var (
	latencyAxis = newLogAxis("latency", formatNanos)

	// percentileAxis plots a percentile as its number of nines: 99.9% is at 3.
	percentileAxis = axis{"percentile", false, func(_, high float64) (from, to float64, ticks []plot.Tick) {
		to = max(math.Ceil(high), 1)
		for nines := 0; nines <= int(to); nines += 1 + int(to)/maxTicks {
			label := []string{"0", "90", "99", "99." + strings.Repeat("9", max(nines-2, 0))}[min(nines, 3)]
			ticks = append(ticks, plot.Tick{Value: float64(nines), Label: label + "%"})
		}
		return 0, to, ticks
	}}

	sizeAxis = axis{"message size", true, func(low, high float64) (from, to float64, ticks []plot.Tick) {
		first, last := math.Floor(math.Log2(low)), math.Ceil(math.Log2(high))
		for power := first; power <= last; power += 1 + math.Floor((last-first)/maxTicks) {
			ticks = append(ticks, plot.Tick{Value: math.Exp2(power), Label: formatBytes(math.Exp2(power))})
		}
		return math.Exp2(first - 0.5), math.Exp2(last + 0.5), ticks
	}}
)

// newElapsedAxis returns the time axis for a log of durationSeconds, and the number
// of seconds in the axis's unit.
func newElapsedAxis(durationSeconds float64) (axis, float64) {
	name, unit := "seconds", 1.0
	switch {
	case durationSeconds > 3*3600:
		name, unit = "hours", 3600
	case durationSeconds > 3*60:
		name, unit = "minutes", 60
	}
	return axis{name + " since the start of the log", false, func(low, high float64) (from, to float64, ticks []plot.Tick) {
		pad := max((high-low)/50, 0.005)
		from, to = max(low-pad, 0), high+pad
		step := math.Pow(10, math.Ceil(math.Log10((to-from)/maxTicks)))
		for _, finer := range []float64{step / 2, step / 5} {
			if (to-from)/finer <= maxTicks {
				step = finer
			}
		}
		for n := math.Ceil(from / step); n*step <= to; n++ {
			ticks = append(ticks, plot.Tick{Value: n * step, Label: strconv.FormatFloat(n*step, 'g', 9, 64)})
		}
		return from, to, ticks
	}}, unit
}

func (a axis) apply(to *plot.Axis) {
	var ticks plot.ConstantTicks
	to.Min, to.Max, ticks = a.fit(to.Min, to.Max)
	to.Tick.Marker, to.Label.Text = ticks, a.label
	if a.isLogarithmic {
		to.Scale = plot.LogScale{}
	}
	to.Padding, to.Label.Padding, to.Tick.Length = 0, 6, 4
	to.Color, to.Tick.Color = gridColor, gridColor
	to.Label.TextStyle.Font, to.Label.TextStyle.Color = labelFont, labelColor
	to.Tick.Label.Font, to.Tick.Label.Color = labelFont, labelColor
}
