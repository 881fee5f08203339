package hlog_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// writeLog writes intervals of 0 to 100,000 samples, with values from nanoseconds to hours.
func writeLog(tb testing.TB) (name string, written []hlog.Interval) {
	tb.Helper()
	name = filepath.Join(tb.TempDir(), "run.hlog")
	w := assert.Must(hlog.Create(name))(tb)
	random, start := rand.New(rand.NewPCG(1, 2)), time.Now()
	for i, count := range []int{1, 0, 7, 149, 1000, 1234, 100_000} {
		h := hlog.NewHistogram()
		for range count {
			hlog.Record(h, time.Duration(math.Exp(30*random.Float64())), 1)
		}
		interval := hlog.Interval{Tag: []string{"", "send-lat/64"}[i%2], Start: start, End: start.Add(1250 * time.Millisecond), Samples: hlog.Pack(h)}
		assert.OK(tb, w.Append(interval.Tag, interval.Start, interval.End, h))
		written, start = append(written, interval), interval.End
	}
	assert.OK(tb, w.Close())
	return name, written
}

func readLog(text []byte) (intervals []hlog.Interval, err error) {
	for interval, err := range hlog.Read(bytes.NewReader(text)) {
		if err != nil {
			return intervals, err
		}
		intervals = append(intervals, interval)
	}
	return intervals, nil
}

var percentiles = []string{"25", "50", "75", "90", "99", "99.9", "99.99", "100"}

func formatSamples(tb testing.TB, interval hlog.Interval) string {
	text := strconv.FormatInt(interval.Samples.TotalCount(), 10)
	for _, p := range percentiles {
		text += fmt.Sprintf(" %d", hlog.Percentile(interval.Samples, assert.Must(strconv.ParseFloat(p, 64))(tb)))
	}
	return text
}

// assertSameTime tolerates 3 ms: the format stores milliseconds, and each reader rounds.
func assertSameTime(t *testing.T, actual, expected time.Time) {
	t.Helper()
	if actual.Sub(expected).Abs() > 3*time.Millisecond {
		t.Errorf("time is %v, expected %v", actual, expected)
	}
}

func assertSameIntervals(t *testing.T, text []byte, expected []hlog.Interval) {
	t.Helper()
	actual := assert.Must(readLog(text))(t)
	assert.Equal(t, "intervals", len(actual), len(expected))
	for i := range expected {
		assert.Equal(t, "tag", actual[i].Tag, expected[i].Tag)
		assert.Equal(t, "samples", formatSamples(t, actual[i]), formatSamples(t, expected[i]))
		assertSameTime(t, actual[i].Start, expected[i].Start)
		assertSameTime(t, actual[i].End, expected[i].End)
	}
}

func TestLogRoundTripsThroughJavaImplementation(t *testing.T) {
	const jar = "/usr/share/java/hdrhistogram.jar"
	assert.SkipUnless(t, "a JDK and libhdrhistogram-java", assert.Err(exec.LookPath("javac")) == nil && assert.Err(os.Stat(jar)) == nil)
	goLog, written := writeLog(t)
	javaLog := filepath.Join(t.TempDir(), "java.hlog")
	java := exec.CommandContext(t.Context(), "java", append([]string{"-cp", jar, "testdata/Relog.java", goLog, javaLog}, percentiles...)...)
	java.Stderr = t.Output()
	lines := strings.Split(strings.TrimSpace(string(assert.Must(java.Output())(t))), "\n")

	assert.Equal(t, "intervals that Java read", len(lines), len(written))
	for i, interval := range written {
		fields := strings.SplitN(lines[i], " ", 4)
		assert.Equal(t, "tag", strings.TrimPrefix(fields[0], "-"), interval.Tag)
		assertSameTime(t, time.UnixMilli(assert.Must(strconv.ParseInt(fields[1], 10, 64))(t)), interval.Start)
		assertSameTime(t, time.UnixMilli(assert.Must(strconv.ParseInt(fields[2], 10, 64))(t)), interval.End)
		assert.Equal(t, "count and percentiles", fields[3], formatSamples(t, interval))
	}
	assertSameIntervals(t, assert.Must(os.ReadFile(javaLog))(t), written)
}

func TestReadAcceptsEditorVariants(t *testing.T) {
	name, written := writeLog(t)
	log := string(assert.Must(os.ReadFile(name))(t))
	for variant, text := range map[string]string{
		"as written":       log,
		"BOM and CRLF":     "\ufeff" + strings.ReplaceAll(log, "\n", "\r\n"),
		"no final newline": strings.TrimSpace(log),
		"blank lines":      strings.ReplaceAll(log, "\n", " \n\n"),
		"no base time":     strings.Replace(log, "BaseTime", "Comment", 1),
	} {
		t.Run(variant, func(t *testing.T) { assertSameIntervals(t, []byte(text), written) })
	}
}

func TestReadReportsLineOfCorruption(t *testing.T) {
	name, written := writeLog(t)
	log := string(assert.Must(os.ReadFile(name))(t))
	for expected, text := range map[string]string{
		"line 1: not an interval":          "name,size\n",
		"line 1: log format version":       strings.Replace(log, "version 1.3", "version 2.0", 1),
		"line 2: start time":               strings.Replace(log, "StartTime: ", "StartTime: x", 1),
		"line 5: corrupt histogram":        strings.Replace(log, "HISTF", "HISTFAAA", 1),
		`line 5: interval length is "NaN"`: strings.Replace(log, ",1.250,", ",NaN,", 1),
	} {
		if _, err := readLog([]byte(text)); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("error is %v, expected it to contain %q", err, expected)
		}
	}
	actual, err := readLog([]byte(log[:len(log)-20]))
	assert.Error(t, err, hlog.ErrTruncated, "line 11")
	assert.Equal(t, "intervals before the truncated line", len(actual), len(written)-1)
}

func TestAppendReplacesDelimitersInTag(t *testing.T) {
	name := filepath.Join(t.TempDir(), "run.hlog")
	w := assert.Must(hlog.Create(name))(t)
	assert.OK(t, w.Append(",a b\n", time.Now(), time.Now(), hlog.NewHistogram()))
	assert.OK(t, w.Close())
	assert.Equal(t, "tag", assert.Must(readLog(assert.Must(os.ReadFile(name))(t)))(t)[0].Tag, "_a_b_")
}

func TestPercentileRoundsRankUp(t *testing.T) {
	h := hlog.NewHistogram()
	hlog.Record(h, 1, 59)
	hlog.Record(h, 1000, 1) // More than 1% of 60.
	assert.Equal(t, "p99", hlog.Percentile(h, 99), 1000)
}

func TestMaximumSampleRoundTrips(t *testing.T) {
	h := hlog.NewHistogram()
	hlog.Record(h, math.MaxInt64, 1)
	assert.Equal(t, "maximum", assert.Must(hlog.Decode(string(assert.Must(h.EncodeV2())(t))))(t).Max(), h.Max())
}

func FuzzRead(f *testing.F) {
	name, _ := writeLog(f)
	f.Add(assert.Must(os.ReadFile(name))(f)[:1000])
	f.Fuzz(func(t *testing.T, text []byte) {
		intervals, _ := readLog(text)
		for _, interval := range intervals {
			if interval.End.Before(interval.Start) || hlog.Percentile(interval.Samples, 99) < 0 {
				t.Errorf("invalid interval %+v", interval)
			}
		}
	})
}
