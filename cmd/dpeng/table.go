package main

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"github.com/dpeng/dpeng/bench"
)

// A resultTable prints each result as soon as it is measured, so its columns have fixed widths.
type resultTable struct {
	out         io.Writer
	reportGbits bool
	hasHeader   bool
	err         error // the first write error
}

func (t *resultTable) printResult(r bench.Result) {
	unit, perUnit := "MiB/s", float64(1<<20)
	if t.reportGbits {
		unit, perUnit = "Gb/s", 1e9/8
	}
	if !t.hasHeader {
		t.hasHeader = true
		t.printf("device %s, %s, %s API", r.Device, r.Connection, r.API)
		if r.Rate > 0 {
			t.printf(", open loop at %d/s", r.Rate)
		}
		t.printf("\n")
		t.printf("%-10s %8s %11s %9s %10s %9s %9s %9s %10s %9s\n",
			"test", "bytes", "iterations", "Mmsg/s", unit, "p50 µs", "p99 µs", "p99.9 µs", "max µs", "allocs/op")
	}
	t.printf("%-10s %8d %11d %9.4f %10.2f %9.3f %9.3f %9.3f %10.3f %9.2f",
		r.Test, r.Size, r.Iterations, r.MsgsPerSec/1e6, r.BytesPerSec/perUnit,
		toMicroseconds(r.P50), toMicroseconds(r.P99), toMicroseconds(r.P999), toMicroseconds(r.Max), r.AllocsPerOp)
	if r.Lost > 0 {
		t.printf("  (%d more were lost)", r.Lost)
	}
	if r.Unsent > 0 {
		t.printf("  (%d more were scheduled but never sent)", r.Unsent)
	}
	if r.Retransmits > 0 {
		t.printf("  (%d packets were retransmitted)", r.Retransmits)
	}
	t.printf("\n")
}

func (t *resultTable) printChanges(changes []bench.Change) {
	t.printf("\n%-32s %-12s %14s %14s %8s\n", "against the baseline", "metric", "old", "new", "change")
	for _, c := range changes {
		t.printf("%-32s %-12s %14.0f %14.0f %+7.1f%%", c.Label, c.Figure, c.Old, c.New, 100*(c.New-c.Old)/c.Old)
		if c.Regressed {
			t.printf("  REGRESSED")
		}
		t.printf("\n")
	}
}

func (t *resultTable) printf(format string, args ...any) {
	_, err := fmt.Fprintf(t.out, format, args...)
	t.err = cmp.Or(t.err, err)
}

func toMicroseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
