// Command compare measures dpeng against the baselines of package baseline (UCX,
// Go's TCP and the hardware limit), and prints a Markdown table.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/dpeng/dpeng/bench/internal/baseline"
)

var plotFile = pflag.String("plot", "", "also plot the ratios to this .svg or .png `file`")

func main() {
	baseline.ServeIfChild()
	rows, cfg, err := parseFlags()
	if err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(2)
	}
	if err := run(rows, cfg); err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

func run(rows []baseline.Row, cfg baseline.Config) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	var outcomes []baseline.Outcome
	for i := 0; i < len(rows) && err == nil; i++ {
		var outcome baseline.Outcome
		outcome, err = baseline.Compare(ctx, rows[i], cfg)
		outcomes = append(outcomes, outcome)
	}
	if *plotFile != "" {
		err = errors.Join(err, baseline.SavePlot(*plotFile, outcomes))
	}
	return errors.Join(err, baseline.WriteMarkdown(os.Stdout, outcomes))
}

func parseFlags() ([]baseline.Row, baseline.Config, error) {
	cfg := baseline.Config{Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	pattern := pflag.String("rows", "", "measure only the rows whose names match this `regexp`")
	names := pflag.StringSlice("baselines", []string{"ucx", "tcp", "hardware-limit"}, "baselines to measure in addition to dpeng")
	cpus := pflag.IntSlice("cpus", []int{0, 1}, "CPUs of the client and the server")
	pflag.IntVar(&cfg.PairCount, "pairs", 7, "sample pairs at one CPU placement that complete a row")
	pflag.StringVar((*string)(&cfg.Placement), "placement", "", "measure only at this CPU `placement`: siblings, near or far")
	pflag.DurationVar(&cfg.SampleDuration, "sample-duration", 150*time.Millisecond, "duration of one sample of one program")
	pflag.DurationVar(&cfg.RowTimeout, "row-timeout", 25*time.Second, "time after which a row is reported with fewer than --pairs pairs")
	pflag.DurationVar(&cfg.NearLatency, "near", 36*time.Nanosecond, "minimum one-way cache line latency of near CPUs; below it they are siblings")
	pflag.DurationVar(&cfg.FarLatency, "far", 100*time.Nanosecond, "minimum one-way cache line latency of far CPUs")
	pflag.StringVar(&cfg.UCXPerftest, "ucx", "ucx_perftest", "`path` of ucx_perftest")
	pflag.Parse()

	switch {
	case pflag.NArg() > 0:
		return nil, cfg, fmt.Errorf("unexpected argument %q", pflag.Arg(0))
	case len(*cpus) != 2 || (*cpus)[0] == (*cpus)[1]:
		return nil, cfg, fmt.Errorf("--cpus is %v, expected two different CPUs", *cpus)
	case cfg.PairCount < 1 || cfg.SampleDuration <= 0 || cfg.RowTimeout <= 0:
		return nil, cfg, fmt.Errorf("--pairs is %d, --sample-duration is %v and --row-timeout is %v, expected positive values",
			cfg.PairCount, cfg.SampleDuration, cfg.RowTimeout)
	case cfg.Placement != "" && !slices.Contains(baseline.Placements(), cfg.Placement):
		return nil, cfg, fmt.Errorf("--placement is %q, expected siblings, near or far", cfg.Placement)
	case cfg.NearLatency > cfg.FarLatency:
		return nil, cfg, fmt.Errorf("--near is %v, expected at most --far (%v)", cfg.NearLatency, cfg.FarLatency)
	}
	cfg.CPUs = baseline.CPUs(*cpus)
	for _, name := range *names {
		if !slices.Contains([]baseline.Baseline{baseline.UCX, baseline.TCP, baseline.HardwareLimit}, baseline.Baseline(name)) {
			return nil, cfg, fmt.Errorf("unknown baseline %q, expected ucx, tcp or hardware-limit", name)
		}
		cfg.Baselines = append(cfg.Baselines, baseline.Baseline(name))
	}
	if _, err := exec.LookPath(cfg.UCXPerftest); err != nil && slices.Contains(cfg.Baselines, baseline.UCX) {
		return nil, cfg, fmt.Errorf("%w: install conda-forge's ucx and set --ucx, or omit ucx from --baselines", err)
	}
	rows, err := selectRows(*pattern)
	return rows, cfg, err
}

func selectRows(pattern string) (rows []baseline.Row, err error) {
	filter, err := regexp.Compile(pattern)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, row := range baseline.Rows() {
		names = append(names, row.Name)
		if filter.MatchString(row.Name) {
			rows = append(rows, row)
		}
	}
	if rows == nil {
		return nil, fmt.Errorf("no row matches %q among %v", pattern, names)
	}
	return rows, nil
}
