package bench

import (
	"os"
	"runtime"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dpeng/dpeng/bench/hlog"
)

// Format is the version of a [Report]'s JSON form.
const Format = 1

// A Report holds the results of one or more runs. In its JSON form, durations are
// numbers of nanoseconds.
type Report struct {
	Format      int      `json:"format"`
	Host        Host     `json:"host"`
	Interrupted bool     `json:"interrupted,omitzero"`
	Results     []Result `json:"results"`
	// Baseline holds the comparison with an earlier report, if one was made.
	Baseline []Change `json:"baseline,omitempty"`
}

// Host describes the client's machine.
type Host struct {
	Name string `json:"name"`
	Arch string `json:"arch"`
	CPUs int    `json:"cpus"`
	Go   string `json:"go"`
}

// NewReport returns a report of this host, with no results yet.
func NewReport() *Report {
	name, _ := os.Hostname() // The name is optional.
	return &Report{Format: Format, Host: Host{name, runtime.GOARCH, runtime.NumCPU(), runtime.Version()}, Results: []Result{}}
}

// A Result is the measurement of one test at one size. Counts and rates are
// sums over all QPs and both directions.
type Result struct {
	Test          Test   `json:"test"`
	Device        string `json:"device"`
	API           API    `json:"api"`
	Connection    string `json:"connection"`
	Size          int    `json:"size"`
	QPs           int    `json:"qps"`
	Bidirectional bool   `json:"bidirectional"`
	Verified      bool   `json:"verified"`
	// Rate is the requests per second that an open loop offered, or 0.
	Rate int64 `json:"rate,omitzero"`
	// The ring formats of client and server, as in hw.DeviceInfo.
	RingFormat       string `json:"ring_format"`
	ServerRingFormat string `json:"server_ring_format"`

	// Iterations counts the operations, or round trips, known to have
	// succeeded. Lost counts the others, which only UC and UD have. Unsent
	// counts the requests of an open loop that were due but unposted at the deadline.
	Iterations  int64         `json:"iterations"`
	Lost        int64         `json:"lost"`
	Unsent      int64         `json:"unsent,omitzero"`
	Elapsed     time.Duration `json:"elapsed_ns"`
	MsgsPerSec  float64       `json:"msgs_per_sec"`
	BytesPerSec float64       `json:"bytes_per_sec"`

	// Retransmits counts the packets that the two ports retransmitted.
	Retransmits uint64 `json:"retransmits"`

	// Heap allocations of each whole process. The server's include the few
	// needed to start and finish a phase.
	AllocsPerOp       float64 `json:"allocs_per_op"`
	ServerAllocsPerOp float64 `json:"server_allocs_per_op"`

	// In a bandwidth test, a sample is the time from the post of a signaled
	// request to its completion. In an open loop every request has one, which
	// starts when the request was due.
	P50  time.Duration `json:"p50_ns"`
	P99  time.Duration `json:"p99_ns"`
	P999 time.Duration `json:"p999_ns"`
	Max  time.Duration `json:"max_ns"`
	// Histogram holds every sample, in nanoseconds, for [hlog.Decode].
	Histogram string `json:"histogram"`
	// Intervals holds the client's samples over time, if [Options].Intervals is set.
	Intervals []hlog.Interval `json:"-"`
}

// counts are one endpoint's counters for a phase.
type counts struct {
	Sent        int64 // requests posted
	Completed   int64 // requests completed; for a pinger, round trips
	Received    int64 // messages from the peer
	Unsent      int64 // requests that were due but not posted
	Elapsed     time.Duration
	Allocs      uint64
	Retransmits uint64 // packets
}

// A phaseReport is one endpoint's counters and samples for a phase.
type phaseReport struct {
	counts
	Samples []bucket
}

// A bucket is a number of samples with the same value.
type bucket struct {
	Value time.Duration `json:"v"`
	Count int64         `json:"n"`
}

func toBuckets(h *hdrhistogram.Histogram) (all []bucket) {
	for _, bar := range h.Distribution() {
		if bar.Count > 0 {
			all = append(all, bucket{time.Duration(bar.From), bar.Count})
		}
	}
	return all
}

// A measurement accumulates the phases of one message size.
type measurement struct {
	*plan
	sent, delivered, unsent int64
	elapsed                 time.Duration
	allocs, serverAllocs    uint64
	retransmits             uint64
	samples                 *hdrhistogram.Histogram
	intervals               []hlog.Interval
}

func (m *measurement) add(client, server phaseReport) {
	m.sent += client.Sent
	if m.Bidirectional {
		m.sent += server.Sent
	}
	if m.isUnreliable() && !m.Test.IsLatency() {
		m.delivered += client.Received + server.Received // A UC or UD send completion does not imply delivery.
	} else {
		m.delivered += client.Completed + server.Completed
	}
	m.elapsed += max(client.Elapsed, server.Elapsed)
	m.unsent += client.Unsent + server.Unsent
	m.retransmits += client.Retransmits + server.Retransmits
	m.allocs += client.Allocs
	m.serverAllocs += server.Allocs
	for _, b := range append(client.Samples, server.Samples...) {
		hlog.Record(m.samples, b.Value, b.Count)
	}
}

// result converts the measurement to a Result. m.delivered must be positive.
func (m *measurement) result(client, server address, size int) (Result, error) {
	encoded, err := m.samples.EncodeV2()
	percentile := func(p float64) time.Duration { return hlog.Percentile(m.samples, p) }
	ops := float64(m.delivered)
	rate := ops / max(m.elapsed, time.Nanosecond).Seconds()
	return Result{
		Test: m.Test, Device: client.Device, API: m.API, Connection: m.Type.String(), Size: size,
		QPs: m.QPs, Bidirectional: m.Bidirectional, Verified: m.Verify, Rate: m.Rate,
		RingFormat: client.Format, ServerRingFormat: server.Format,
		Iterations: m.delivered, Lost: m.sent - m.delivered, Unsent: m.unsent, Retransmits: m.retransmits, Elapsed: m.elapsed,
		MsgsPerSec: rate, BytesPerSec: rate * float64(size),
		AllocsPerOp: float64(m.allocs) / ops, ServerAllocsPerOp: float64(m.serverAllocs) / ops,
		P50: percentile(50), P99: percentile(99), P999: percentile(99.9), Max: time.Duration(m.samples.Max()),
		Histogram: string(encoded), Intervals: m.intervals,
	}, err
}
