package main

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/bench/tune"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/textfile"
)

// storedDirectory holds files that an earlier version of dpeng wrote.
const storedDirectory = "testdata/format1/"

func readStored(t *testing.T, name string) []byte {
	t.Helper()
	return assert.Must(os.ReadFile(storedDirectory + name))(t)
}

// assertEncodesAsStored checks that document prints as exactly the stored file. For a
// document decoded from that file, this shows that no key was dropped or renamed.
func assertEncodesAsStored(t *testing.T, name string, document any) {
	t.Helper()
	var actual strings.Builder
	assert.OK(t, printJSON(&actual, document))
	assert.Equal(t, name+" after a round trip", actual.String(), string(readStored(t, name)))
}

func TestStoredBenchReportRoundTrips(t *testing.T) {
	assertEncodesAsStored(t, "bench.json", assert.Must(textfile.Parse(storedDirectory+"bench.json", bench.ReadReport))(t))
}

func TestStoredSoakResultsRoundTrip(t *testing.T) {
	for _, name := range []string{"soak_failed.json", "soak_peers.json"} {
		assertEncodesAsStored(t, name, assert.Must(soak.Read(bytes.NewReader(readStored(t, name))))(t))
	}
}

func TestStoredTuneOutcomeAndConfigRoundTrip(t *testing.T) {
	file := assert.Must(config.Load(storedDirectory + "tune.toml"))(t)
	assert.Equal(t, "settings", file.Settings, config.Settings{
		Engine: engine.Config{Device: "shm", Format: "mlx4", Pollers: 1, Spin: 200 * time.Microsecond, Batch: 64},
		Send:   config.Send{List: 64, SignalEvery: 64, Inline: -1},
	})

	// Settings are only ever read from TOML, so those of the same run replace the JSON object.
	useFileSettings := json.WithUnmarshalers(json.UnmarshalFromFunc(func(decoder *jsontext.Decoder, s *config.Settings) error {
		*s = file.Settings
		return decoder.SkipValue()
	}))
	var outcome tune.Outcome
	assert.OK(t, json.Unmarshal(readStored(t, "tune.json"), &outcome, jsonOptions, useFileSettings))
	assert.Equal(t, "status", outcome.Status, tune.NoImprovement)
	assertEncodesAsStored(t, "tune.json", outcome)
}

func TestStoredLogHasAllSamplesOfItsBenchResult(t *testing.T) {
	merged, intervalCount := hlog.NewHistogram(), 0
	for interval, err := range hlog.Read(bytes.NewReader(readStored(t, "bench.hlog"))) {
		assert.OK(t, err)
		if intervalCount++; intervalCount == 1 {
			assert.Equal(t, "start in Unix milliseconds", interval.Start.UnixMilli(), 1799411449647+134)
			assert.Equal(t, "length", interval.End.Sub(interval.Start), 79*time.Millisecond)
		}
		assert.Equal(t, "tag", interval.Tag, "send-lat_64_B_at_500/s")
		interval.Samples.MergeInto(merged)
	}
	result := assert.Must(textfile.Parse(storedDirectory+"bench.json", bench.ReadReport))(t).Results[0]
	assert.Equal(t, "interval count", intervalCount, 5)
	assert.Equal(t, "sample count", merged.TotalCount(), result.Iterations)
	assert.Equal(t, "p50, p99 and maximum",
		[]time.Duration{hlog.Percentile(merged, 50), hlog.Percentile(merged, 99), hlog.Percentile(merged, 100)},
		[]time.Duration{result.P50, result.P99, result.Max})
}

func TestReportRendersStoredFiles(t *testing.T) {
	page := filepath.Join(t.TempDir(), "report.html")
	args := []string{"report", "-o", page}
	for _, name := range []string{"bench.json", "bench.hlog", "soak_failed.json", "soak_peers.json"} {
		args = append(args, storedDirectory+name)
	}
	assert.Equal(t, "exit status", run(t.Context(), args, t.Output(), t.Output()), exitSuccess)
	assert.Contains(t, string(assert.Must(os.ReadFile(page))(t)),
		"example-host", "45.6 µs", "Latency over time", "a byte is 0x86", "No result from 127.0.0.1:23000")
}
