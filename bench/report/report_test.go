package report

import (
	"bytes"
	jsonv1 "encoding/json"
	"encoding/json/v2"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/html"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newSamples returns 999 samples of the typical latency and one of 100 times that.
func newSamples(typical time.Duration) hlog.Histogram {
	h := hlog.NewPacked()
	_ = h.RecordValues(int64(typical), 999)
	_ = h.RecordValue(int64(100 * typical))
	return h
}

func newResult(tb testing.TB, test bench.Test, size int, latency time.Duration) bench.Result {
	rate := 1 / latency.Seconds()
	return bench.Result{
		Test: test, Device: "shm", API: bench.Actor, Connection: "RC", Size: size, MsgsPerSec: rate, BytesPerSec: rate * float64(size),
		P50: latency, P99: latency, Max: 100 * latency, Histogram: string(assert.Must(newSamples(latency).EncodeV2())(tb)),
	}
}

func writeJSON(tb testing.TB, name string, document any) string {
	tb.Helper()
	assert.OK(tb, os.WriteFile(name, assert.Must(json.Marshal(document, jsonv1.FormatDurationAsNano(true)))(tb), 0o600))
	return name
}

func writeRun(tb testing.TB, name string, results ...bench.Result) string {
	tb.Helper()
	return writeJSON(tb, name, bench.Report{Format: bench.Format, Host: bench.Host{Name: name}, Results: results})
}

// writeLog writes an interval of a second for each latency.
func writeLog(tb testing.TB, name, tag string, latencies ...time.Duration) string {
	tb.Helper()
	w, start := assert.Must(hlog.Create(name))(tb), time.Now()
	for _, latency := range latencies {
		assert.OK(tb, w.Append(tag, start, start.Add(time.Second), newSamples(latency)))
		start = start.Add(time.Second)
	}
	assert.OK(tb, w.Close())
	return name
}

// renderPage returns the text and the element names of the page. It fails the test on
// an external resource, an event handler or a value that the template rejected.
func renderPage(t *testing.T, title string, files ...string) (text string, elements []string) {
	t.Helper()
	var page bytes.Buffer
	assert.Must(Write(&page, title, files...))(t)
	for node := range assert.Must(html.Parse(&page))(t).Descendants() {
		if node.Type == html.TextNode {
			text += " " + node.Data
		} else {
			elements = append(elements, node.Data)
		}
		for _, a := range node.Attr {
			if a.Key == "src" || strings.HasPrefix(a.Key, "on") || a.Key == "href" && a.Val[0] != '#' || strings.Contains(a.Val, "ZgotmplZ") {
				t.Errorf("the page has %s=%q", a.Key, a.Val)
			}
		}
	}
	return strings.Join(strings.Fields(text), " "), elements
}

func TestPageContainsEveryChartType(t *testing.T) {
	t.Chdir(t.TempDir())
	text, elements := renderPage(t, "Rack 7",
		writeRun(t, "old", newResult(t, bench.SendLat, 64, 1000), newResult(t, bench.SendBW, 64, 100), newResult(t, bench.SendBW, 4096, 500)),
		writeRun(t, "new", newResult(t, bench.SendLat, 64, 1500), newResult(t, bench.SendBW, 64, 50)),
		writeLog(t, "log", "reads", 1000, 2000))
	assert.Contains(t, text, "Rack 7", "send-lat 64 B p50 1 µs 1.5 µs +50%", "send-bw 64 B rate 10 M/s 20 M/s +100%", "99.9%", "4 KiB", "8.19 GB/s", "seconds since the start of the log")
	// Percentiles of two tests and a log, two metrics against size, and one timeline.
	assert.Equal(t, "charts", len(slices.DeleteFunc(elements, func(name string) bool { return name != "svg" })), 6)
}

func TestLabelsAreHTMLEscaped(t *testing.T) {
	t.Chdir(t.TempDir())
	const label = `"'><marquee>&amp;{{.}}`
	r := newResult(t, bench.SendBW, 64, 100)
	r.Device, r.Connection, r.API, r.RingFormat = label, label, label, label
	text, elements := renderPage(t, label, writeRun(t, label+"1", r), writeRun(t, label+"2", r), writeLog(t, label+"3", label, 100))
	assert.Contains(t, text, label+"1", label+"3")
	assert.Equal(t, "a label became an element", slices.Contains(elements, "marquee"), false)
}

// writeSoak writes the result of one host of a soak. Its link to the last host is lossy.
func writeSoak(tb testing.TB, name string, hostIndex int, hosts []string, failures ...soak.Failure) string {
	tb.Helper()
	r := soak.Result{Format: soak.Format, Name: hosts[hostIndex], Peers: hosts, Device: name, Failures: failures, PortErrors: map[string]uint64{name: 1}}
	for i, to := range hosts {
		l := soak.Link{From: r.Name, To: to, Elapsed: time.Second, Ops: 1, Bytes: 2e9, Datagrams: 1000}
		if hostIndex == 0 && i == len(hosts)-1 {
			l.Dropped = 50
		}
		if i != hostIndex {
			r.Links = append(r.Links, l)
		}
	}
	return writeJSON(tb, name, r)
}

func TestMatrixShowsLossyLinkMissingHostAndFailure(t *testing.T) {
	t.Chdir(t.TempDir())
	const label = `"'><marquee>`
	hosts, failure := []string{"a", "b", label}, soak.Failure{Kind: soak.Stall, Host: "b", Detail: label}
	text, elements := renderPage(t, "", writeSoak(t, label, 0, hosts, failure), writeSoak(t, "b", 1, hosts, failure))
	assert.Contains(t, text, "a to "+label+" drops 5% of UC and UD", "No result from "+label, "2 GB/s", "5.00% dropped", "FAILED")
	assert.Equal(t, "occurrences of the failure", strings.Count(text, "stall on b: "+label), 1)
	assert.Equal(t, "a label became an element", slices.Contains(elements, "marquee"), false)
}

func TestLargeMatrixIncludesHostsOfSuspectLinks(t *testing.T) {
	t.Chdir(t.TempDir())
	var hosts []string
	for i := range 1000 {
		hosts = append(hosts, fmt.Sprint("n", i))
	}
	g := assert.Must(loadFiles(writeSoak(t, "n0", 0, hosts)))(t).buildGrids()[0]
	assert.Equal(t, "hosts drawn", g.DrawnHosts, append(hosts[:maxDrawnHosts-1:maxDrawnHosts-1], "n999"))
	assert.Equal(t, "the last cell", g.Rows[0][maxDrawnHosts-1].Reasons, "drops 5% of UC and UD")
}

func TestPercentileCurveEndsAtMaximumSample(t *testing.T) {
	points := computePercentileCurve(newSamples(10))
	for _, p := range points[:len(points)-1] {
		assert.Equal(t, "latency below 99.9%", p.Y, 10)
	}
	if last := points[len(points)-1]; last.Y != 1000 || last.X < 2.999 || last.X > 3.001 {
		t.Errorf("the curve ends at %v, expected 1000 ns at three nines", last)
	}
}

func TestDownsamplingPreservesOutlier(t *testing.T) {
	t.Chdir(t.TempDir())
	latencies := slices.Repeat([]time.Duration{10}, 2*maxPoints+1)
	latencies[777] = 20
	s := assert.Must(loadFiles(writeLog(t, "log", "", latencies...)))(t).logs[0].series.values[0]
	assert.Equal(t, "points and samples", []int{len(s.points), int(s.samples.TotalCount())}, []int{maxPoints/2 + 1, 1000 * len(latencies)})
	for i, p := range s.points {
		assert.Equal(t, "the point has the stall", p.maxima == [...]time.Duration{2000, 20, 20, 20}, i == 777/4)
	}
}

func TestTruncatedLogIsRenderedWithWarning(t *testing.T) {
	t.Chdir(t.TempDir())
	name := writeLog(t, "log", "", 10, 10)
	assert.OK(t, os.Truncate(name, assert.Must(os.Stat(name))(t).Size()-10))
	text, _ := renderPage(t, "", name)
	assert.Contains(t, text, "log: line 6: the log is truncated", "Latency over time")
	text, _ = renderPage(t, "", writeLog(t, "early", ""))
	assert.Contains(t, text, "early: the log ends before its first interval")
}

func TestInvalidFileErrorNamesFileAndCause(t *testing.T) {
	t.Chdir(t.TempDir())
	for text, expected := range map[string]string{
		"":                             "the file is empty",
		"\x89PNG\r\n":                  "not a JSON result",
		"# Notes\n":                    "not a result, nor an HDR log",
		"# Notes\nspin = 0\n":          "line 2: not an interval",
		`{"format": 2, "ops": 1}`:      "its format is version 2",
		`{"format": 1, "ops": 1}`:      `not a result of "dpeng soak"`,
		`{"format": 1, "ops": -1}`:     "line 1: ",
		`{"name": "x"}`:                "not a result of",
		`{"format": 9, "results": []}`: "its format is version 9",
	} {
		assert.OK(t, os.WriteFile("file", []byte(text), 0o600))
		assert.Error(t, assert.Err(loadFiles("file")), bench.ErrInput, "file: "+expected)
	}
	assert.Error(t, assert.Err(loadFiles(".")), bench.ErrInput, "is a directory")
}

func TestValueAndFileNameFormatting(t *testing.T) {
	assert.Equal(t, "formatted values",
		[]string{formatNanos(999), formatNanos(999_600), formatNanos(1234), formatSize(1023), formatSize(1 << 20), formatCount(-123456), formatRate(0.5)},
		[]string{"999 ns", "1 ms", "1.23 µs", "1023 B", "1 MiB", "-123,456", "0.5 /s"})
	assert.Equal(t, "names", trimCommonDirectory([]string{"/runs/a/x.json", "/runs/b/x.json"}), []string{"a/x.json", "b/x.json"})
}

// FuzzPage checks that every file that parses also renders.
func FuzzPage(f *testing.F) {
	dir := f.TempDir()
	f.Add(assert.Must(os.ReadFile(writeLog(f, dir+"/log", "tag", 0, time.Hour)))(f))
	f.Add(assert.Must(os.ReadFile(writeRun(f, dir+"/run", newResult(f, bench.SendBW, 1, 1), newResult(f, bench.SendBW, 1<<30, time.Hour))))(f))
	f.Add(assert.Must(os.ReadFile(writeSoak(f, dir+"/soak", 0, []string{"a", "b"})))(f))
	f.Fuzz(func(t *testing.T, text []byte) {
		if r := new(report); r.addFile("file", bytes.NewReader(text)) == nil {
			assert.OK(t, r.writeHTML(io.Discard, ""))
		}
	})
}
