package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dpeng/dpeng/bench/internal/linkmatrix"
	"github.com/dpeng/dpeng/bench/soak"
)

const (
	maxLabelledHosts  = 16  // above this host count, cells show only a color
	maxDrawnHosts     = 128 // above this host count, the hosts of suspect links are preferred and the rest omitted
	maxListedSuspects = 8   // suspect links listed above a matrix
)

// A soakRun is a file with one host's result.
type soakRun struct {
	File string
	*soak.Result
}

// mergeSoaks returns the host matrix of each soak among the files.
func (r *report) mergeSoaks() []*linkmatrix.Matrix {
	var results []*soak.Result
	for _, s := range r.soaks {
		results = append(results, s.Result)
	}
	return linkmatrix.Merge(results...)
}

// collectFailures returns each failure once, although both hosts of a link report it.
func (r *report) collectFailures() (all []soak.Failure) {
	seen := map[soak.Failure]bool{}
	for _, s := range r.soaks {
		for _, f := range s.Failures {
			if !seen[f] {
				seen[f], all = true, append(all, f)
			}
		}
	}
	return all
}

// A grid is the template data of a host matrix.
type grid struct {
	*linkmatrix.Matrix
	ListedSuspects []linkmatrix.Suspect
	DrawnHosts     []string
	Compact        bool
	Rows           [][]gridCell // both indexes correspond to DrawnHosts
}

type gridCell struct {
	*soak.Link
	Reasons      string
	RelativeRate float64 // the link's rate divided by the highest rate, from 0 to 1
}

func (r *report) buildGrids() (all []*grid) {
	for _, m := range r.mergeSoaks() {
		g := &grid{Matrix: m, ListedSuspects: m.Suspects[:min(len(m.Suspects), maxListedSuspects)], DrawnHosts: selectHosts(m)}
		reasons, maxRate := map[*soak.Link]string{}, 1e-9
		for _, s := range m.Suspects {
			reasons[s.Link] = strings.Join(s.Reasons, ", ")
		}
		for _, from := range g.DrawnHosts {
			row := make([]gridCell, len(g.DrawnHosts))
			for i, to := range g.DrawnHosts {
				if l := m.Link(from, to); l != nil {
					row[i], maxRate = gridCell{l, reasons[l], l.BytesPerSec()}, max(maxRate, l.BytesPerSec())
				}
			}
			g.Rows = append(g.Rows, row)
		}
		for _, row := range g.Rows {
			for i := range row {
				row[i].RelativeRate /= maxRate
			}
		}
		g.Compact, all = len(g.DrawnHosts) > maxLabelledHosts, append(all, g)
	}
	return all
}

// selectHosts returns up to maxDrawnHosts hosts in the order of m.Hosts, preferring
// those of suspect links.
func selectHosts(m *linkmatrix.Matrix) []string {
	var candidates []string
	for _, s := range m.Suspects {
		candidates = append(candidates, s.From, s.To)
	}
	chosen := map[string]bool{}
	for _, host := range append(candidates, m.Hosts...) {
		if len(chosen) < maxDrawnHosts {
			chosen[host] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(m.Hosts), func(host string) bool { return !chosen[host] })
}

// Lightness returns the HSL lightness of the cell, in percent.
func (c gridCell) Lightness() int { return 97 - int(20*c.RelativeRate) }

func formatPercent(fraction float64) string { return fmt.Sprintf("%.2f%%", 100*fraction) }
