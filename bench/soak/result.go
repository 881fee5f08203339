package soak

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/bench/internal/harness/hostlist"
	"github.com/dpeng/dpeng/bench/internal/harness/resultfile"
)

// Format is the version of a [Result]'s JSON form.
const Format = 1

// A Result is one host's outcome of a soak. Without Config.Peers it covers both processes.
// In its JSON form, durations are numbers of nanoseconds.
type Result struct {
	Format int        `json:"format"`
	Host   bench.Host `json:"host"`
	// Name is the host's entry in Peers.
	Name    string        `json:"name"`
	Peers   []string      `json:"peers,omitempty"`
	Device  string        `json:"device"`
	Seed    uint64        `json:"seed"`
	Start   time.Time     `json:"start"`
	Elapsed time.Duration `json:"elapsed_ns"`
	// Interrupted is set until the run has finished without interruption.
	Interrupted bool `json:"interrupted,omitzero"`

	// Counts are the sums over Links.
	Counts
	Mismatches  uint64 `json:"mismatches"`
	Lost        uint64 `json:"lost"`
	Duplicated  uint64 `json:"duplicated"`
	Retransmits uint64 `json:"retransmits"`
	Flaps       uint64 `json:"flaps"` // times that the port went down
	Kills       uint64 `json:"kills"`

	// Failures lists at most the first 100.
	Failures []Failure `json:"failures"`
	Links    []Link    `json:"links"`
	// PortErrors holds the increase of each port error counter that increased.
	PortErrors map[string]uint64 `json:"port_errors"`
	// Usage is the process's resource usage before the load, at its peak, and at the end.
	Usage struct {
		Start Usage `json:"start"`
		Peak  Usage `json:"peak"`
		End   Usage `json:"end"`
	} `json:"usage"`
}

// Counts are the counters of the connections that a host initiated.
type Counts struct {
	// Ops and Bytes count the RC operations that both sides have verified.
	Ops   uint64 `json:"ops"`
	Bytes uint64 `json:"bytes"`
	// Flushed counts the send and receive requests that were flushed when a connection closed.
	Flushed uint64 `json:"flushed"`
	// Reconnects counts the connections that replaced another, and Broken those
	// that an injected flap or kill disconnected.
	Reconnects uint64 `json:"reconnects"`
	Broken     uint64 `json:"broken"`
	// Datagrams counts the messages sent on UC and UD, and Dropped those that
	// did not arrive. Those transports are unreliable, so a drop is not a failure.
	Datagrams uint64 `json:"datagrams"`
	Dropped   uint64 `json:"dropped"`
}

func (c *Counts) add(more Counts) {
	c.Ops += more.Ops
	c.Bytes += more.Bytes
	c.Flushed += more.Flushed
	c.Reconnects += more.Reconnects
	c.Broken += more.Broken
	c.Datagrams += more.Datagrams
	c.Dropped += more.Dropped
}

// A Link holds the results of the connections that one host initiated to another.
type Link struct {
	From string `json:"from"`
	To   string `json:"to"`
	Counts
	Elapsed time.Duration `json:"elapsed_ns"`
	Failed  bool          `json:"failed,omitzero"`
	// A sample is the time from the post of a round to one of its completions.
	P50 time.Duration `json:"p50_ns"`
	P99 time.Duration `json:"p99_ns"`
	Max time.Duration `json:"max_ns"`
}

// BytesPerSec returns the link's bandwidth.
func (l *Link) BytesPerSec() float64 { return float64(l.Bytes) / max(l.Elapsed, 1).Seconds() }

// Loss returns the fraction of the link's datagrams that did not arrive.
func (l *Link) Loss() float64 { return float64(l.Dropped) / float64(max(l.Datagrams, 1)) }

// A Kind is a kind of [Failure].
type Kind string

// The kinds of failure.
const (
	Mismatch  Kind = "mismatch"  // a byte, or a field of a completion, is wrong
	Loss      Kind = "loss"      // a request has no completion
	Duplicate Kind = "duplicate" // a request has two completions
	Stall     Kind = "stall"     // a connection has had no completion for Config.Stall
	Leak      Kind = "leak"      // the process's resource usage exceeds its limit
	Error     Kind = "error"     // a request or call failed, or a peer was lost
)

// A Failure describes one detected error and its location.
type Failure struct {
	Kind Kind   `json:"kind"`
	Host string `json:"host"` // the host that detected it
	Seed uint64 `json:"seed"`
	// The affected connection, if any: its hosts, slot index, generation and round.
	// QP is the QP number on Host.
	From       string `json:"from,omitempty"`
	To         string `json:"to,omitempty"`
	Connection int    `json:"lane"` //nolint:misspell // A stored key of format 1.
	Generation uint64 `json:"life"`
	Round      int    `json:"round"`
	QP         uint32 `json:"qp,omitzero"`
	// The affected request, if any. Offset is relative to its first byte.
	Op     string `json:"op,omitempty"`
	Size   int    `json:"size"`
	Offset int    `json:"offset"`
	Detail string `json:"detail"`
}

// String returns one line that is safe to print, even if a peer sent the failure.
func (f Failure) String() string {
	location := fmt.Sprintf("seed %d", f.Seed)
	if f.From != "" {
		location += fmt.Sprintf(", %s to %s", f.From, f.To)
	}
	if f.QP != 0 {
		location += fmt.Sprintf(", connection %d, generation %d, round %d, QP %#x", f.Connection, f.Generation, f.Round, f.QP)
	}
	if f.Op != "" {
		location += fmt.Sprintf(", %s of %d bytes, offset %d", f.Op, f.Size, f.Offset)
	}
	return harness.SanitizeText(fmt.Sprintf("%s on %s: %s (%s)", f.Kind, f.Host, f.Detail, location))
}

// Verdict returns "FAILED", "interrupted" or "clean".
func (r *Result) Verdict() string {
	switch {
	case len(r.Failures) > 0:
		return "FAILED"
	case r.Interrupted:
		return "interrupted"
	}
	return "clean"
}

// Err returns the failures as an error, or nil if there is none.
func (r *Result) Err() error {
	const shown = 5
	var all []error
	for _, f := range r.Failures[:min(len(r.Failures), shown)] {
		all = append(all, errors.New(f.String()))
	}
	if len(r.Failures) > shown {
		all = append(all, fmt.Errorf("and %d more", len(r.Failures)-shown))
	}
	return errors.Join(all...)
}

func isPrintableName(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) })
}

// Read decodes and validates the JSON form of a [Result].
func Read(r io.Reader) (*Result, error) {
	result, err := resultfile.Decode[Result](r, "dpeng soak", Format, "name", "links", "failures")
	if err != nil {
		return nil, err
	}
	switch {
	case result.Name == "" || len(result.Links) == 0:
		return nil, errors.New(`not a result of "dpeng soak": its "name" or "links" is empty`)
	case len(result.Peers) > hostlist.MaxHosts || len(result.Links) > hostlist.MaxHosts:
		return nil, fmt.Errorf("it has more peers than the limit of %d", hostlist.MaxHosts)
	case len(result.Peers) > 0 && !slices.Contains(result.Peers, result.Name):
		return nil, fmt.Errorf("its host %.40q is not among its peers", result.Name)
	case len(result.Failures) == 0 && result.Mismatches|result.Lost|result.Duplicated > 0:
		return nil, fmt.Errorf(`it counts %d mismatched, %d lost and %d duplicated requests, but "failures" is empty`, result.Mismatches, result.Lost, result.Duplicated)
	}
	for i, l := range result.Links {
		if !isPrintableName(l.From) || !isPrintableName(l.To) || min(l.Elapsed, l.P50, l.P99) < 0 || l.Dropped > l.Datagrams {
			return nil, fmt.Errorf("link %d, from %.40q to %.40q, has an empty or unprintable name, a negative time, or more datagrams dropped than sent", i+1, l.From, l.To)
		}
	}
	return result, nil
}
