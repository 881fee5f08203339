package baseline

import (
	"context"
	"log/slog"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"gonum.org/v1/plot/plotter"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestMain(m *testing.M) {
	ServeIfChild()
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent())
}

func findRow(name string) Row {
	rows := Rows()
	return rows[slices.IndexFunc(rows, func(r Row) bool { return r.Name == name })]
}

func TestSamplesAlternateAndPairsAcrossPlacementChangeAreDiscarded(t *testing.T) {
	// The simulated CPU placement changes during the 6th and the 11th sample. At Far,
	// dpeng's latency doubles and UCX variant b is faster than variant a.
	var order []string
	currentPlacement := func() Placement {
		if len(order) >= 6 && len(order) < 11 {
			return Far
		}
		return Near
	}
	newRunner := func(name string, near, far float64) runner {
		return func(context.Context, time.Duration) (float64, error) {
			order = append(order, name)
			return map[Placement]float64{Near: near, Far: far}[currentPlacement()], nil
		}
	}
	c := &comparison{
		Baselines: []Baseline{UCX}, PairCount: 3, RowTimeout: time.Hour, Logger: slog.New(slog.DiscardHandler),
		outcome:         newOutcome(findRow("shm/send-lat/64")),
		detectPlacement: func() (Placement, error) { return currentPlacement(), nil },
		dpeng:           newRunner("d", 150, 300),
		variants:        map[Baseline][]variant{UCX: {{"a", newRunner("a", 100, 500)}, {"b", newRunner("b", 120, 400)}}},
	}
	if err := c.run(t.Context()); err != nil {
		t.Fatal(err)
	}
	if actual, expected := strings.Join(order, ""), "ab"+"da"+"ad"+"ab"+"db"+"b"+"ad"+"da"; actual != expected {
		t.Errorf("sample order is %s, expected %s", actual, expected)
	}

	var table strings.Builder
	if err := WriteMarkdown(&table, []Outcome{c.outcome}); err != nil {
		t.Fatal(err)
	}
	for _, expected := range []string{
		"| near | 3 | 0.150 µs | 0.100 µs | 1.50× UCX's time | - | - | a |",
		"| far | 1 | 0.300 µs | 0.400 µs | 0.75× UCX's time | - | - | b |",
		"changed: 2.",
	} {
		if !strings.Contains(strings.Join(strings.Fields(table.String()), " "), expected) {
			t.Errorf("table does not contain %q:\n%s", expected, &table)
		}
	}
}

func TestLatencyDeterminesPlacement(t *testing.T) {
	cfg := Config{NearLatency: 36, FarLatency: 100}
	for latency, expected := range map[time.Duration]Placement{22: Siblings, 58: Near, 260: Far} {
		assert.Equal(t, "placement", cfg.classifyLatency(latency), expected)
	}
}

func TestRatioIsTheMedianOfRatios(t *testing.T) {
	s := Samples{Dpeng: []float64{1, 20, 30}, Baselines: map[Baseline][]float64{UCX: {1, 2, 15}}, reference: UCX}
	if actual := s.Ratio(); actual != 2 { // The ratio of the medians is 10.
		t.Errorf("ratio is %v, expected 2", actual)
	}
}

// newShortConfig returns a Config that measures one short pair. Its latency
// thresholds are zero, so every placement is classified as Far.
func newShortConfig(t *testing.T, baselines ...Baseline) Config {
	t.Helper()
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil || allowed.Count() < 2 || runtime.GOMAXPROCS(0) < 2 {
		t.Skip("needs two CPUs")
	}
	t.Setenv("GORACE", "atexit_sleep_ms=0") // The race detector otherwise delays each child's exit by 1 s.
	var cpus []int
	for cpu := 0; len(cpus) < 2; cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return Config{
		Baselines: baselines, CPUs: CPUs(cpus), PairCount: 1, SampleDuration: 10 * time.Millisecond, RowTimeout: time.Hour,
		UCXPerftest: "ucx_perftest", Logger: slog.New(slog.DiscardHandler),
	}
}

func assertMeasured(t *testing.T, cfg Config, rows ...string) {
	t.Helper()
	for _, name := range rows {
		outcome, err := Compare(t.Context(), findRow(name), cfg)
		if err != nil {
			t.Fatal(err)
		}
		s := outcome.ByPlacement[Far]
		if median(s.Dpeng) <= 0 || slices.ContainsFunc(cfg.Baselines, func(p Baseline) bool { return median(s.Baselines[p]) <= 0 }) {
			t.Errorf("%s: a sample is missing from %+v", name, s)
		}
	}
}

func TestCompareWithTCPAndHardwareLimit(t *testing.T) {
	assertMeasured(t, newShortConfig(t, TCP, HardwareLimit), "shm/send-lat/64", "shm/send-bw/64", "shm/write-bw/1m",
		"udp/send-lat/64", "udp/send-bw/64", "udp/read-bw/4k")
}

func TestCompareNetConnAndBlockingWithTCP(t *testing.T) {
	assertMeasured(t, newShortConfig(t, TCP), "shm/net.Conn/lat/64", "shm/net.Conn/bw/1m", "udp/blocking/read/4k")
}

func TestCompareWithUCX(t *testing.T) {
	cfg := newShortConfig(t, UCX)
	assert.SkipUnless(t, cfg.UCXPerftest, assert.Err(exec.LookPath(cfg.UCXPerftest)) == nil)
	assertMeasured(t, cfg, "shm/write-bw/1m", "udp/read-bw/4k")
}

const ucxOutput = `[1.5] [host:1:0] perftest.c:1 UCX WARN one, two
iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
1000,0.250,0.3,0.4,200.00,152.59,3333333,2500000
`

func TestParseUCX(t *testing.T) {
	if actual, err := parseUCX(ucxOutput); err != nil || actual != (ucxResult{medianNanos: 250, rate: 2.5e6}) {
		t.Errorf("parsed %+v with error %v, expected the median latency and the overall rate", actual, err)
	}
	if actual, err := parseUCX(ucxOutput[:len(ucxOutput)-12]); err == nil {
		t.Errorf("parsed %+v from a truncated record, expected an error", actual)
	}
}

func FuzzParseUCX(f *testing.F) {
	f.Add(ucxOutput)
	f.Add(strings.ReplaceAll(ucxOutput, "2500000", "inf"))
	f.Fuzz(func(t *testing.T, output string) {
		if actual, err := parseUCX(output); err == nil && !(actual.rate > 0 && actual.medianNanos >= 0 && actual.rate+actual.medianNanos < math.MaxFloat64) {
			t.Errorf("accepted %+v", actual)
		}
	})
}

func TestPlotInvertsLatencyRatios(t *testing.T) {
	var outcomes []Outcome
	for _, row := range Rows()[1:4] { // A latency, and two rates.
		outcomes = append(outcomes, newOutcome(row))
	}
	for _, o := range outcomes[:2] {
		o.ByPlacement[Far].Dpeng, o.ByPlacement[Far].Baselines[UCX] = []float64{4}, []float64{1}
	}
	assert.Equal(t, "points", computeSpeedups(outcomes, Far), plotter.XYs{{X: 0.25, Y: 0}, {X: 4, Y: 1}})

	file := filepath.Join(t.TempDir(), "ratios.svg")
	assert.OK(t, SavePlot(file, outcomes))
	assert.Equal(t, "the plot names the last row", strings.Contains(string(assert.Must(os.ReadFile(file))(t)), outcomes[2].Name), true)
}
