package bench

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func sampleResult(tb testing.TB, test Test, latency time.Duration, rate float64) Result {
	m := measurement{plan: &plan{Test: test, API: Actor, QPs: 1}, samples: hlog.NewHistogram()}
	m.sent, m.delivered, m.elapsed = int64(rate), int64(rate), time.Second
	hlog.Record(m.samples, latency, 1)
	return assert.Must(m.result(address{Device: "shm"}, address{}, 64))(tb)
}

func sampleReport(tb testing.TB) (*Report, string) {
	report := NewReport()
	report.Results = append(report.Results, sampleResult(tb, SendLat, 500, 1e6))
	return report, string(assert.Must(json.Marshal(report, harness.JSONOptions, jsontext.WithIndent(" ")))(tb))
}

func TestReadReportAcceptsBOMAndUnknownKeys(t *testing.T) {
	expected, text := sampleReport(t)
	for _, text := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") + "\r\n", `{"note": 1,` + text[1:]} {
		assert.Equal(t, "report", assert.Must(ReadReport(strings.NewReader(text)))(t), expected)
	}
}

func TestReadReportDescribesInvalidFile(t *testing.T) {
	_, text := sampleReport(t)
	for expected, text := range map[string]string{
		"the file is empty":                  " \n",
		"not a JSON result":                  "device shm, RC, actor API\n",
		`not a result of "dpeng bench`:       `{"format": 1, "ops": 5}`,
		`not a result of dpeng: it has no`:   `{"results": []}`,
		"its format is version 2":            `{"format": 2, "results": "new"}`,
		"line 2: damaged JSON":               text[:12],
		`line 1: "results" cannot be this n`: `{"format": 1, "results": 5}`,
		"it has more than the limit":         `{"format": 1, "results": [` + strings.Repeat("{},", 1e6) + "{}]}",
		"result 1: unknown test":             strings.Replace(text, "send-lat", "ping", 1),
		"result 1: the size is 0":            strings.Replace(text, `"size": 64`, `"size": 0`, 1),
		"result 1: the rates are 0":          strings.Replace(text, "msgs_per_sec", "msgs", 1),
		"result 1: damaged histogram":        strings.Replace(text, "HISTF", "HISTFAAAA", 1),
	} {
		assert.Contains(t, fmt.Sprint(assert.Err(ReadReport(strings.NewReader(text)))), expected)
	}
}

func FuzzReadReport(f *testing.F) {
	_, text := sampleReport(f)
	f.Add([]byte(text))
	f.Fuzz(func(t *testing.T, text []byte) {
		report, err := ReadReport(bytes.NewReader(text))
		if err == nil && len(report.Results) > 0 {
			assert.Must(json.Marshal(Compare(report.Results, &report.Results[0], 0)))(t) // Marshal fails on an infinite value.
		}
	})
}

func TestCompareSelectsMetricsByTest(t *testing.T) {
	baseline := []Result{sampleResult(t, SendLat, 1000, 1e6), sampleResult(t, SendBW, 1000, 1e6)}
	for _, c := range []struct {
		result   Result
		expected map[string]bool
	}{
		{sampleResult(t, SendLat, 1090, 1), map[string]bool{"p50_ns": false, "p99_ns": false}},
		{sampleResult(t, SendLat, 1110, 1e6), map[string]bool{"p50_ns": true, "p99_ns": true}},
		{sampleResult(t, SendBW, time.Hour, 0.91e6), map[string]bool{"msgs_per_sec": false}},
		{sampleResult(t, SendBW, 1000, 0.89e6), map[string]bool{"msgs_per_sec": true}},
		{sampleResult(t, SendBW, 1000, 9e6), map[string]bool{"msgs_per_sec": false}},
		{sampleResult(t, ReadBW, 1000, 1), map[string]bool{}},
	} {
		actual := map[string]bool{}
		for _, change := range Compare(baseline, &c.result, 0.1) {
			actual[change.Figure] = change.Regressed
		}
		assert.Equal(t, "regressed", actual, c.expected)
	}
}
