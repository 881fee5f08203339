// Package linkmatrix merges the per-host results of a multi-host soak into a matrix of
// directed links, and finds the links that failed or perform much worse than the rest.
package linkmatrix

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dpeng/dpeng/bench/soak"
)

// A Matrix holds the links between the hosts of one soak.
type Matrix struct {
	Hosts []string
	// Missing lists the hosts that have no result.
	Missing []string
	// Suspects are the outliers, in order of increasing bandwidth.
	Suspects []Suspect

	results map[string]*soak.Result
	links   map[[2]string]*soak.Link
}

// A Suspect is a link that failed or is much worse than the best quartile.
type Suspect struct {
	*soak.Link
	Reasons []string
}

// Link returns the link from one host to another, or nil if it has no result.
func (m *Matrix) Link(from, to string) *soak.Link { return m.links[[2]string{from, to}] }

// Merge returns one matrix for each soak among results. It skips results without a
// list of peers.
func Merge(results ...*soak.Result) (matrices []*Matrix) {
	for _, r := range results {
		if len(r.Peers) == 0 {
			continue
		}
		i := slices.IndexFunc(matrices, func(m *Matrix) bool { return m.results[r.Name] == nil && slices.Equal(m.Hosts, r.Peers) })
		if i < 0 {
			i = len(matrices)
			matrices = append(matrices, &Matrix{Hosts: r.Peers, results: map[string]*soak.Result{}, links: map[[2]string]*soak.Link{}})
		}
		matrices[i].results[r.Name] = r
	}
	for _, m := range matrices {
		m.findSuspects()
	}
	return matrices
}

// A link is a suspect if it is worse than the best quartile by one of these factors.
const (
	bandwidthFactor = 3
	p99Factor       = 5
	lossFactor      = 5
	// Loss below either minimum can be chance, or a single buffer overflow.
	minLossRatio    = 0.002
	minDroppedCount = 10
)

func (m *Matrix) findSuspects() {
	var links []*soak.Link
	for _, host := range m.Hosts {
		r := m.results[host]
		if r == nil {
			m.Missing = append(m.Missing, host)
			continue
		}
		for i := range r.Links {
			l := &r.Links[i]
			m.links[[2]string{l.From, l.To}], links = l, append(links, l)
		}
	}
	rate := -lowerQuartile(links, func(l *soak.Link) float64 { return -l.BytesPerSec() })
	p99 := lowerQuartile(links, func(l *soak.Link) float64 { return float64(l.P99) })
	loss := lowerQuartile(links, (*soak.Link).Loss)
	for _, l := range links {
		var reasons []string
		if l.Failed {
			reasons = append(reasons, "failed")
		}
		if l.Dropped >= minDroppedCount && l.Loss() > max(lossFactor*loss, minLossRatio) {
			reasons = append(reasons, fmt.Sprintf("drops %.2g%% of UC and UD", 100*l.Loss()))
		}
		if bandwidthFactor*l.BytesPerSec() < rate {
			reasons = append(reasons, fmt.Sprintf("has %.2g%% of a good link's rate", 100*l.BytesPerSec()/rate))
		}
		if p99 > 0 && float64(l.P99) > p99Factor*p99 {
			reasons = append(reasons, fmt.Sprintf("has %.0f times a good link's p99", float64(l.P99)/p99))
		}
		if reasons != nil {
			m.Suspects = append(m.Suspects, Suspect{l, reasons})
		}
	}
	slices.SortStableFunc(m.Suspects, func(a, b Suspect) int { return cmp.Compare(a.BytesPerSec(), b.BytesPerSec()) })
}

// lowerQuartile returns the 25th percentile of metric over the working links, or 0 if
// there are none. The median is no reference: one faulty host of four affects half
// of the links.
func lowerQuartile(links []*soak.Link, metric func(*soak.Link) float64) float64 {
	var values []float64
	for _, l := range links {
		if !l.Failed && l.Ops > 0 {
			values = append(values, metric(l))
		}
	}
	if slices.Sort(values); values == nil {
		return 0
	}
	return values[len(values)/4]
}

// Summarize returns one line for each matrix, followed by one for each of its suspects.
func Summarize(matrices []*Matrix) string {
	var text strings.Builder
	for _, m := range matrices {
		fmt.Fprintf(&text, "%d hosts, %d without a result; outlier links: %d\n", len(m.Hosts), len(m.Missing), len(m.Suspects))
		for _, s := range m.Suspects {
			fmt.Fprintf(&text, "  %s to %s %s\n", s.From, s.To, strings.Join(s.Reasons, ", "))
		}
	}
	return text.String()
}
