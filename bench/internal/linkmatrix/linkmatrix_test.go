package linkmatrix

import (
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newClusterResults returns the results of four hosts with similar links, after applying
// modify to each link.
func newClusterResults(modify func(*soak.Link)) (all []*soak.Result) {
	hosts := []string{"a", "b", "c", "d"}
	for _, from := range hosts {
		r := &soak.Result{Name: from, Peers: hosts}
		for i, to := range hosts {
			l := soak.Link{From: from, To: to, Elapsed: time.Second, P99: time.Duration(100 + 20*i),
				Ops: 1, Bytes: uint64(1000 + 200*i), Datagrams: 1e4, Dropped: uint64(i)}
			if modify(&l); from != to {
				r.Links = append(r.Links, l)
			}
		}
		all = append(all, r)
	}
	return all
}

func TestMergeFindsLinksOfFaultyHost(t *testing.T) {
	assert.Equal(t, "suspects among similar links", len(Merge(newClusterResults(func(*soak.Link) {})...)[0].Suspects), 0)
	for reason, modify := range map[string]func(*soak.Link){
		"failed":                         func(l *soak.Link) { l.Failed = true },
		"drops 1% of UC and UD":          func(l *soak.Link) { l.Dropped = 100 },
		"has 10% of a good link's rate":  func(l *soak.Link) { l.Bytes = 120 },
		"has 10 times a good link's p99": func(l *soak.Link) { l.P99 = 1200 },
	} {
		m := Merge(newClusterResults(func(l *soak.Link) {
			if l.From == "d" || l.To == "d" {
				modify(l)
			}
		})...)[0]
		assert.Equal(t, reason+": links of the faulty host", len(m.Suspects), 6)
		for _, s := range m.Suspects {
			assert.Equal(t, s.From+" to "+s.To, s.Reasons, []string{reason})
		}
	}
}

func TestMergeSeparatesRuns(t *testing.T) {
	results := newClusterResults(func(*soak.Link) {})
	all := Merge(append(results, results[1], &soak.Result{Name: "first"})...)
	assert.Equal(t, "missing hosts", [][]string{all[0].Missing, all[1].Missing}, [][]string{nil, {"a", "c", "d"}})
	assert.Equal(t, "matrices", len(all), 2)
}
