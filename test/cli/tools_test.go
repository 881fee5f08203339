package cli_test

import (
	"encoding/json/v2"
	"os"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func writeFile(t *testing.T, name, text string) {
	t.Helper()
	assert.OK(t, os.WriteFile(name, []byte(text), 0o600))
}

func readFile(t *testing.T, name string) string {
	t.Helper()
	return string(assert.Must(os.ReadFile(name))(t))
}

func TestOpenLoopResultAndLogRenderAsReport(t *testing.T) {
	t.Chdir(t.TempDir())
	p := startCommand(t, "bench send-bw -s 64 --rate 2k -n 500 --hlog run.hlog --json").expectExit(0, "")
	writeFile(t, "run.json", p.stdout.String())

	logged := hlog.NewHistogram()
	for in, err := range hlog.Read(strings.NewReader(readFile(t, "run.hlog"))) {
		assert.OK(t, err)
		in.Samples.MergeInto(logged)
	}
	r := p.decodeReport().Results[0]
	assert.Equal(t, "rate, operations and p99", []any{r["rate"], r["iterations"], r["p99_ns"]},
		[]any{2000.0, float64(logged.TotalCount()), float64(hlog.Percentile(logged, 99))})

	startCommand(t, "report run.json run.hlog").expectExit(0, "wrote report.html")
	assert.Equal(t, "charts", strings.Count(readFile(t, "report.html"), "<svg"), 3)
	startCommand(t, "report run.json").expectExit(2, "report.html: it exists")
	startCommand(t, "report run.json -o ./run.json").expectExit(2, "one of the inputs")
	startCommand(t, "report run.json -o report.html").expectExit(0, "")
}

func TestLogWriteErrorFailsRun(t *testing.T) {
	startCommand(t, "bench send-bw -n 10 --hlog /dev/full").expectExit(2, "no space left")
}

func TestBaselineComparisonDetectsRegression(t *testing.T) {
	t.Chdir(t.TempDir())
	const run = "bench send-bw -s 64 -n 1000 "
	measured := startCommand(t, run+"--json").expectExit(0, "").decodeReport().Results[0]
	for name, rate := range map[string]float64{"slow.json": 1e-3, "fast.json": 1e15} {
		measured["msgs_per_sec"], measured["bytes_per_sec"] = rate, 64*rate
		writeFile(t, name, string(assert.Must(json.Marshal(map[string]any{"format": 1, "results": []any{measured}}))(t)))
	}
	startCommand(t, run+"--baseline slow.json").expectExit(0, "")
	startCommand(t, run+"--baseline fast.json --threshold 100%").expectExit(0, "")
	startCommand(t, run+"--baseline fast.json -q 2").expectExit(2, "fast.json has no send-bw 64 B 2 QPs")

	var compared struct{ Baseline []struct{ Regressed bool } }
	startCommand(t, run+"--baseline fast.json --json").expectExit(1, "1 of 1 metrics regressed by more than 10%").decodeJSON(&compared)
	assert.Equal(t, "regressed", compared.Baseline[0].Regressed, true)
}

func TestTuneOutputLoadsInBenchAndConfigPackage(t *testing.T) {
	t.Chdir(t.TempDir())
	// Without a server, the search would start a child process for each of over 100 trials.
	_, _, serverArgs := startServer(t)
	serverArgs = " send-lat" + serverArgs

	startCommand(t, "tune -D 5ms --p99 1ns"+serverArgs).expectExit(1, "out of reach")
	assert.Error(t, assert.Err(os.Stat("dpeng.toml")), os.ErrNotExist, "")

	writeFile(t, "tuned.toml", "")
	// A trial this short has one request, so a host stall cannot leave requests unsent.
	p := startCommand(t, "tune -D 1us --p99 10s --json -o tuned.toml"+serverArgs)
	var outcome struct {
		Settings struct{ Batch int }
	}
	p.expectExit(0, "wrote tuned.toml").decodeJSON(&outcome)
	assert.Equal(t, "batch", assert.Must(config.Load("tuned.toml"))(t).Engine.Batch, outcome.Settings.Batch)
	startCommand(t, "bench send-bw -n 10 --config tuned.toml").expectExit(0, "")
}

func TestFlagsOverrideConfigFile(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "my.toml", "device = \"udp\"\npost_list = 10\nsignal_every = 5\ninline = 64\n")
	for args, expected := range map[string][]any{
		"read-bw":                      {"udp", int64(20)},
		"send-bw -d shm -l 25":         {"shm", int64(4)},
		"write-bw -d shm -t 4":         {"shm", int64(25)},
		"send-lat -d shm --api direct": {"shm", int64(100)},
	} {
		r := startCommand(t, "bench -s 64 -n 100 --json --config my.toml "+args).expectExit(0, "").decodeReport().Results[0]
		sampleCount := assert.Must(hlog.Decode(r["histogram"].(string)))(t).TotalCount()
		assert.Equal(t, args+": device and completions", []any{r["device"].(string)[:3], sampleCount}, expected)
	}
	writeFile(t, "my.toml", "\ndevice = \"mlx5_O\"\n")
	startCommand(t, "bench --config my.toml").expectExit(2, `my.toml: line 2: open device "mlx5_O"`)
	startCommand(t, "bench send-lat -n 1 --config my.toml -d shm").expectExit(0, "")
	writeFile(t, "my.toml", "\npolers = 2\n")
	startCommand(t, "bench --config my.toml").expectExit(2, `my.toml: line 2: unknown key "polers"`)
}
