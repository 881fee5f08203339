package soak

import (
	"maps"
	"slices"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
)

// maxFailures is how many failures a result lists.
const maxFailures = 100

// abort stops the soak for a failure that belongs to no link.
func (n *node) abort(kind Kind, detail string) {
	n.recordFailure(Failure{Kind: kind, Host: n.name(n.local.Index), Seed: n.Seed, Detail: detail})
	n.stop()
}

// recordFailure adds f to the result, unless the other side has already reported it.
func (n *node) recordFailure(f Failure) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := &n.result
	if slices.Contains(r.Failures, f) {
		return
	}
	if len(r.Failures) < maxFailures {
		r.Failures = append(r.Failures, f)
	}
	if count := map[Kind]*uint64{Mismatch: &r.Mismatches, Loss: &r.Lost, Duplicate: &r.Duplicated}[f.Kind]; count != nil {
		*count++
	}
}

// snapshot returns the result so far.
func (n *node) snapshot() *Result {
	n.mu.Lock()
	r := n.result
	r.Failures = slices.Clone(r.Failures)
	for _, peer := range slices.Sorted(maps.Keys(n.links)) {
		link, samples := n.links[peer].result, n.links[peer].samples
		link.P50, link.P99, link.Max = hlog.Percentile(samples, 50), hlog.Percentile(samples, 99), time.Duration(samples.Max())
		if link.Elapsed == 0 {
			link.Elapsed = time.Since(r.Start)
		}
		r.Links, r.Elapsed = append(r.Links, link), max(r.Elapsed, link.Elapsed)
	}
	n.mu.Unlock()

	r.PortErrors, r.Flaps = n.portErrors.update(), n.flaps.count.Load()
	r.Usage.Peak, r.Usage.End = n.leaks.peak, n.leaks.last
	if n.second != nil {
		n.second.mergeInto(&r)
	}
	r.Retransmits = r.PortErrors[retransmitsKey]
	for _, l := range r.Links {
		r.add(l.Counts)
	}
	return &r
}
