// Package report renders benchmark results, soak results and HDR logs as one HTML
// page, which has no scripts and loads no external resources.
//
// [Write] detects the type of each file from its content, reduces each log to a
// summary of bounded size, draws the charts as inline SVG and executes page.html.
package report

import (
	"bufio"
	"bytes"
	_ "embed"
	"errors"
	"html/template"
	"io"
	"strings"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/internal/harness/resultfile"
	"github.com/dpeng/dpeng/bench/internal/linkmatrix"
	"github.com/dpeng/dpeng/bench/soak"
	"github.com/dpeng/dpeng/internal/textfile"
)

// A report holds the parsed input files, in argument order.
type report struct {
	runs  []run
	soaks []soakRun
	logs  []*logSummary
}

// A run is a file of benchmark results.
type run struct {
	Name string
	*bench.Report
}

// Write reads the named files and writes the page to w. It returns a text summary of the
// outlier links of each multi-host soak among them. If a file is unreadable or invalid,
// nothing is written, and the error is a [bench.ErrInput] that names the file and the cause.
func Write(w io.Writer, title string, names ...string) (summary string, err error) {
	r, err := loadFiles(names...)
	if err != nil {
		return "", err
	}
	return linkmatrix.Summarize(r.mergeSoaks()), r.writeHTML(w, title)
}

func loadFiles(names ...string) (*report, error) {
	r := new(report)
	for i, label := range trimCommonDirectory(names) {
		_, err := textfile.Parse(names[i], func(file io.Reader) (*report, error) { return r, r.addFile(label, file) })
		if err != nil {
			return nil, bench.BadInput(err)
		}
	}
	return r, nil
}

// addFile parses file as an HDR log, a soak result or a benchmark report, depending
// on its content.
func (r *report) addFile(name string, file io.Reader) error {
	text := bufio.NewReader(textfile.NewReader(file))
	prefix, err := text.Peek(text.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if prefix = bytes.TrimSpace(prefix); startsLikeLog(prefix) {
		hasHeader := bytes.HasPrefix(prefix, []byte("#[Histogram log format"))
		l, err := readLog(name, text)
		switch {
		case err != nil:
			return err
		case l.IntervalCount == 0 && !hasHeader:
			return errors.New("not a result, nor an HDR log with any interval")
		case l.IntervalCount == 0 && l.Warning == nil:
			l.Warning = errors.New("the log ends before its first interval")
		}
		r.logs = append(r.logs, l)
		return nil
	}
	doc, err := resultfile.Read(text)
	if err != nil {
		return err
	}
	if doc.Has("ops") {
		result, err := soak.Read(doc.Reader())
		r.soaks = append(r.soaks, soakRun{name, result})
		return err
	}
	if !doc.Has("results") {
		return errors.New(`not a result of "dpeng bench --json" or "dpeng soak --json"`)
	}
	results, err := bench.ReadReport(doc.Reader())
	r.runs = append(r.runs, run{name, results})
	return err
}

func startsLikeLog(text []byte) bool {
	return len(text) > 0 && (bytes.ContainsAny(text[:1], `#"0123456789`) || bytes.HasPrefix(text, []byte("Tag=")))
}

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	pageStyle string
)

// A page is the data of the template page.html.
type page struct {
	Title       string
	Style       template.CSS
	Grids       []*grid
	Soaks       []soakRun
	Failures    []soak.Failure
	Runs        []run
	Logs        []*logSummary
	Comparison  []*comparisonRow
	Percentiles []*chart
	Sizes       []*chart
	Timelines   []*chart
}

func (r *report) writeHTML(w io.Writer, title string) error {
	t, err := template.New("page").Funcs(template.FuncMap{
		"time": formatTime, "size": formatSize, "count": formatCount, "rate": formatRate, "bandwidth": formatBandwidth,
		"percent": formatPercent, "join": strings.Join, "bytes": formatTotal,
	}).Parse(pageSource)
	if err != nil {
		return err
	}
	return t.Execute(w, page{
		Title: title, Style: template.CSS(pageStyle), Runs: r.runs, Logs: r.logs,
		Grids: r.buildGrids(), Soaks: r.soaks, Failures: r.collectFailures(),
		Comparison: r.buildComparison(), Percentiles: r.buildPercentileCharts(), Sizes: r.buildSizeCharts(), Timelines: r.buildTimelineCharts(),
	})
}
