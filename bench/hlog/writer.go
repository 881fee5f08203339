package hlog

import (
	"fmt"
	"os"
	"strings"
	"time"
	"unicode"
)

const legend = `"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"`

// A Writer appends intervals to a log. It does not buffer, so the log of a
// process that is killed has every interval that was appended.
type Writer struct {
	file     *os.File
	baseTime time.Time
}

// Create creates or truncates the named file and writes the log header. Interval
// timestamps are relative to the time of the call.
func Create(name string) (*Writer, error) {
	file, err := os.Create(name)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	// Round down to milliseconds with Add, which unlike Truncate keeps the monotonic clock reading.
	w := &Writer{file, now.Add(-time.Duration(now.Nanosecond()) % time.Millisecond)}
	_, err = fmt.Fprintf(file, "#[Histogram log format version 1.3]\n"+
		"#[StartTime: %.3f (seconds since epoch), %s]\n#[BaseTime: %.3[1]f (seconds since epoch)]\n%[3]s\n",
		float64(w.baseTime.UnixMilli())/1e3, w.baseTime.UTC().Format(time.RFC3339), legend)
	if err != nil {
		_ = file.Close() // The write error is the one to report.
		return nil, err
	}
	return w, nil
}

// Append writes the samples taken between start and end. The tag, which may be
// empty, names their series. Commas, spaces and unprintable characters in tag are
// replaced by underscores, as the format requires. Append is safe for concurrent use.
func (w *Writer) Append(tag string, start, end time.Time, samples Histogram) error {
	encoded, err := samples.EncodeV2()
	if err != nil {
		return err
	}
	if tag != "" {
		tag = "Tag=" + strings.Map(sanitizeTagRune, tag) + ","
	}
	// By convention the maximum is in milliseconds.
	_, err = fmt.Fprintf(w.file, "%s%.3f,%.3f,%.6f,%s\n",
		tag, start.Sub(w.baseTime).Seconds(), end.Sub(start).Seconds(), float64(samples.Max())/1e6, encoded)
	return err
}

func sanitizeTagRune(r rune) rune {
	if r == ',' || r == ' ' || !unicode.IsPrint(r) {
		return '_'
	}
	return r
}

// Close closes the file.
func (w *Writer) Close() error { return w.file.Close() }
