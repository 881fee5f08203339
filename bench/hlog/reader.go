package hlog

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dpeng/dpeng/internal/textfile"
)

// An Interval holds the samples of the series named Tag between Start and End.
type Interval struct {
	Tag        string
	Start, End time.Time
	Samples    *hdrhistogram.PackedHistogram
}

// ErrTruncated means that a log ends in the middle of a line, for example because
// the disk was full. The preceding intervals are valid.
var ErrTruncated = errors.New("the log is truncated")

const (
	maxLineLength  = 4 << 20 // in bytes
	maxSeconds     = 1 << 32 // limit of a timestamp or an interval length
	secondsPerYear = 365 * 24 * 3600
)

// Read yields the intervals of a log, in constant memory. It stops after the
// first error, which includes the line number.
func Read(r io.Reader) iter.Seq2[Interval, error] {
	return func(yield func(Interval, error) bool) {
		var (
			p          parser
			hasNewline bool // the last line scanned ended with a newline
			lineNumber = 1
		)
		lines := bufio.NewScanner(textfile.NewReader(r))
		lines.Buffer(nil, maxLineLength)
		lines.Split(func(data []byte, atEOF bool) (n int, line []byte, err error) {
			n, line, err = bufio.ScanLines(data, atEOF)
			hasNewline = n > 0 && data[n-1] == '\n'
			return n, line, err
		})
		for ; lines.Scan(); lineNumber++ {
			interval, err := p.parseLine(strings.TrimSpace(lines.Text()))
			if err != nil {
				if !hasNewline && p.intervalCount > 0 {
					err = ErrTruncated
				}
				yield(Interval{}, fmt.Errorf("line %d: %w", lineNumber, err))
				return
			}
			if interval.Samples != nil && !yield(interval, nil) {
				return
			}
		}
		if err := lines.Err(); err != nil {
			yield(Interval{}, fmt.Errorf("line %d: %w", lineNumber, err))
		}
	}
}

// A parser holds the times from a log's header, in seconds since the Unix epoch.
type parser struct {
	startTime, baseTime float64
	hasBaseTime         bool
	intervalCount       int
}

// parseLine returns an Interval with nil Samples for a header, comment or empty line.
func (p *parser) parseLine(text string) (_ Interval, err error) {
	switch key, rest, _ := strings.Cut(text, " "); {
	case key == "#[StartTime:":
		value, _, _ := strings.Cut(rest, " ")
		p.startTime, err = parseSeconds("start time", value)
	case key == "#[BaseTime:":
		value, _, _ := strings.Cut(rest, " ")
		p.baseTime, err = parseSeconds("base time", value)
		p.hasBaseTime = true
	case strings.HasPrefix(text, "#[Histogram log format version "):
		if version := strings.Trim(text[strings.LastIndexByte(text, ' '):], " ]"); !strings.HasPrefix(version, "1.") {
			err = fmt.Errorf("log format version is %.20q, expected 1.x", version)
		}
	case text != "" && text[0] != '#' && !strings.HasPrefix(text, `"StartTimestamp"`):
		return p.parseInterval(text)
	}
	return Interval{}, err
}

func (p *parser) parseInterval(text string) (interval Interval, err error) {
	if rest, tagged := strings.CutPrefix(text, "Tag="); tagged {
		interval.Tag, text, _ = strings.Cut(rest, ",")
	}
	fields := strings.SplitN(text, ",", 5)
	if len(fields) != 4 {
		return interval, fmt.Errorf("not an interval of an HDR log: %.40q, expected the fields start, length, maximum and histogram", text)
	}
	start, err := parseSeconds("interval start", fields[0])
	if err != nil {
		return interval, err
	}
	length, err := parseSeconds("interval length", fields[1])
	if err != nil {
		return interval, err
	}
	if interval.Samples, err = Decode(fields[3]); err != nil {
		return interval, fmt.Errorf("corrupt histogram: %w", err)
	}
	// The format specifies that without a BaseTime header, a timestamp more than a
	// year before StartTime is relative to StartTime.
	if !p.hasBaseTime && start < p.startTime-secondsPerYear {
		p.baseTime = p.startTime
	}
	p.hasBaseTime = true
	p.intervalCount++
	interval.Start = time.UnixMilli(int64(math.Round((p.baseTime + start) * 1e3)))
	interval.End = interval.Start.Add(time.Duration(math.Round(length*1e3)) * time.Millisecond)
	return interval, nil
}

func parseSeconds(fieldName, text string) (float64, error) {
	s, err := strconv.ParseFloat(text, 64)
	if err != nil || !(s >= 0 && s < maxSeconds) {
		return 0, fmt.Errorf("%s is %.40q, expected a number of seconds", fieldName, text)
	}
	return s, nil
}
