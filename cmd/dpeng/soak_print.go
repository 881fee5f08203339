package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/dpeng/dpeng/bench/soak"
)

// soakProgress prints the progress of a soak: as a bar on a terminal, and otherwise as
// about 100 lines. A failure or a new kind of port error is printed immediately.
type soakProgress struct {
	out                 io.Writer
	duration            time.Duration
	bar                 *progressbar.ProgressBar
	last                soak.Result // the result of the previous progress line
	printedFailureCount int
	seenPortErrors      map[string]bool
}

func newSoakProgress(out io.Writer, duration time.Duration) *soakProgress {
	return &soakProgress{out: out, duration: cmp.Or(duration, soak.DefaultDuration), seenPortErrors: map[string]bool{}}
}

func (p *soakProgress) start(r *soak.Result) {
	fmt.Fprintf(p.out, "%ssoaking %s for %v with seed %d\n", formatHostPrefix(r), r.Device, p.duration, r.Seed)
	if file, ok := p.out.(*os.File); ok && term.IsTerminal(int(file.Fd())) && r.Peers == nil {
		p.bar = progressbar.NewOptions64(p.duration.Milliseconds()+1, progressbar.OptionSetWriter(p.out),
			progressbar.OptionSetWidth(10), progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))
	}
}

// formatHostPrefix identifies the host in output that a job launcher merges.
func formatHostPrefix(r *soak.Result) string {
	if r.Peers == nil {
		return ""
	}
	return r.Name + ": "
}

func (p *soakProgress) update(r *soak.Result) {
	for ; p.printedFailureCount < len(r.Failures) && r.Peers != nil; p.printedFailureCount++ {
		p.printLine(r, r.Failures[p.printedFailureCount].String())
	}
	var newErrors []string
	for name := range r.PortErrors {
		if !p.seenPortErrors[name] {
			p.seenPortErrors[name], newErrors = true, append(newErrors, name)
		}
	}
	if slices.Sort(newErrors); newErrors != nil {
		p.printLine(r, "new port errors: "+strings.Join(newErrors, ", "))
	}

	seconds := (r.Elapsed - p.last.Elapsed).Seconds()
	if seconds <= 0 || p.bar == nil && seconds+0.5 < max(p.duration/100, 10*time.Second).Seconds() {
		return
	}
	line := fmt.Sprintf("%v  %.0f ops/s  %.0f MiB/s  %d reconnects  %d MiB resident", r.Elapsed.Round(time.Second),
		float64(r.Ops-p.last.Ops)/seconds, float64(r.Bytes-p.last.Bytes)/seconds/(1<<20), r.Reconnects, r.Usage.End.Resident>>20)
	if p.last = *r; p.bar == nil {
		p.printLine(r, line)
		return
	}
	p.bar.Describe(line)
	_ = p.bar.Set64(min(r.Elapsed, p.duration).Milliseconds()) // A display error must not fail the soak.
}

func (p *soakProgress) printLine(r *soak.Result, line string) {
	p.clearBar()
	fmt.Fprintln(p.out, formatHostPrefix(r)+line)
}

// clearBar erases the bar until the next update.
func (p *soakProgress) clearBar() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}

// printSoak prints a result in one write, so that it is not interleaved with other hosts' output.
func printSoak(out io.Writer, r *soak.Result) error {
	var text strings.Builder
	fmt.Fprintf(&text, "%s%s after %v on %s, seed %d\n", formatHostPrefix(r), r.Verdict(), r.Elapsed.Round(time.Second/10), r.Device, r.Seed)
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "  verified\t%d operations, %.2f GiB\n", r.Ops, float64(r.Bytes)/(1<<30))
	fmt.Fprintf(w, "  detected\t%d mismatches, %d lost, %d duplicated\n", r.Mismatches, r.Lost, r.Duplicated)
	fmt.Fprintf(w, "  churn\t%d reconnects, %d requests flushed; %d flaps and %d kills broke %d connections\n",
		r.Reconnects, r.Flushed, r.Flaps, r.Kills, r.Broken)
	fmt.Fprintf(w, "  UC and UD\t%d sent, %d dropped\n", r.Datagrams, r.Dropped)
	var portErrors []string
	for _, name := range slices.Sorted(maps.Keys(r.PortErrors)) {
		portErrors = append(portErrors, fmt.Sprint(r.PortErrors[name], " ", name))
	}
	fmt.Fprintf(w, "  port errors\t%s\n", cmp.Or(strings.Join(portErrors, ", "), "none"))
	start, peak, end := r.Usage.Start, r.Usage.Peak, r.Usage.End
	fmt.Fprintf(w, "  start/peak/end\t%d/%d/%d descriptors, %d/%d/%d mappings, %d/%d/%d MiB of heap, %d/%d/%d MiB resident\n",
		start.Descriptors, peak.Descriptors, end.Descriptors, start.Mappings, peak.Mappings, end.Mappings,
		start.Heap>>20, peak.Heap>>20, end.Heap>>20, start.Resident>>20, peak.Resident>>20, end.Resident>>20)
	for _, l := range r.Links {
		fmt.Fprintf(w, "  to %s\t%.1f MiB/s, p50 %.0f µs, p99 %.0f µs, %.2f%% of UC and UD dropped%s\n",
			l.To, l.BytesPerSec()/(1<<20), toMicroseconds(l.P50), toMicroseconds(l.P99), 100*l.Loss(), map[bool]string{true: ", FAILED"}[l.Failed])
	}
	_ = w.Flush() // Writes to a strings.Builder cannot fail.
	_, err := io.WriteString(out, text.String())
	return err
}
