package bench

import (
	"fmt"
	"strings"
)

// Label identifies the test, size and load, but not the device or its settings.
// Results with the same label are comparable.
func (r *Result) Label() string { return fmt.Sprintf("%s %d B%s", r.Test, r.Size, r.Variant()) }

// Variant lists the load's non-default properties, each preceded by a space.
func (r *Result) Variant() string {
	var text strings.Builder
	add := func(differs bool, word string) {
		if differs {
			text.WriteString(" " + word)
		}
	}
	add(r.Connection != "RC", r.Connection)
	add(r.API != Actor, string(r.API))
	add(r.QPs > 1, fmt.Sprint(r.QPs, " QPs"))
	add(r.Bidirectional, "bidirectional")
	add(r.Verified, "verified")
	add(r.Rate > 0, fmt.Sprintf("at %d/s", r.Rate))
	return text.String()
}

// A Change compares one metric of a result with the same metric of a baseline.
type Change struct {
	Label  string  `json:"label"`
	Figure string  `json:"figure"` // the metric's JSON key in a Result
	Old    float64 `json:"old"`
	New    float64 `json:"new"`
	// Worse is the increase of a latency or the decrease of a rate, as a fraction of
	// Old. It is negative for an improvement.
	Worse     float64 `json:"worse"`
	Regressed bool    `json:"regressed"`
}

// Compare compares r with the last result in baseline that has the same label, and
// returns nil if there is none. It compares the message rate of a bandwidth test, p50
// and p99 of a latency test, and all three of an open loop. A metric has regressed if
// it is worse by more than threshold, a fraction.
func Compare(baseline []Result, r *Result, threshold float64) (changes []Change) {
	var old *Result
	label := r.Label()
	for i := range baseline {
		if baseline[i].Label() == label {
			old = &baseline[i]
		}
	}
	if old == nil {
		return nil
	}
	add := func(figure string, before, now, sign float64) {
		worse := sign * (now - before) / before
		changes = append(changes, Change{label, figure, before, now, worse, worse > threshold})
	}
	if r.Rate > 0 || !r.Test.IsLatency() {
		add("msgs_per_sec", old.MsgsPerSec, r.MsgsPerSec, -1)
	}
	if r.Rate > 0 || r.Test.IsLatency() {
		add("p50_ns", float64(max(old.P50, 1)), float64(r.P50), 1)
		add("p99_ns", float64(max(old.P99, 1)), float64(r.P99), 1)
	}
	return changes
}
