package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/internal/textfile"
)

// measure executes runs and prints their results, including those completed before an
// error or interrupt.
func (b *benchCommand) measure(ctx context.Context, cmd *cobra.Command, server string, runs []bench.Params) (err error) {
	var baseline *bench.Report
	if b.baselinePath != "" {
		if baseline, err = textfile.Parse(b.baselinePath, bench.ReadReport); err != nil {
			return bench.BadInput(err)
		}
	}
	report := bench.NewReport()
	table := &resultTable{out: cmd.OutOrStdout(), reportGbits: b.reportGbits}
	err = b.runEach(ctx, server, runs, func(r bench.Result) {
		report.Results = append(report.Results, r)
		if !b.json {
			table.printResult(r)
		}
	})
	if errors.Is(err, context.Canceled) && cmd.Context().Err() != nil {
		report.Interrupted, err = true, errors.New("interrupted before anything was measured")
		if len(report.Results) > 0 {
			fmt.Fprintln(cmd.ErrOrStderr(), "dpeng: interrupted")
			err = nil
		}
	}
	if baseline != nil && err == nil {
		err = b.compareWithBaseline(cmd, baseline, report)
		if !b.json && len(report.Baseline) > 0 {
			table.printChanges(report.Baseline)
		}
	}
	if b.json && (len(report.Results) > 0 || report.Interrupted) {
		err = errors.Join(err, printJSON(cmd.OutOrStdout(), report))
	}
	return errors.Join(err, table.err)
}

// runEach executes runs until one fails, calls onResult with each result, and writes
// the --hlog file.
func (b *benchCommand) runEach(ctx context.Context, server string, runs []bench.Params, onResult func(bench.Result)) (err error) {
	var (
		log    *hlog.Writer
		logErr error
	)
	if b.options.Intervals = b.hlogPath != ""; b.options.Intervals {
		if log, err = hlog.Create(b.hlogPath); err != nil {
			return bench.BadInput(err)
		}
		defer func() {
			if logErr = errors.Join(logErr, log.Close()); logErr != nil {
				err = logErr
			}
		}()
	}
	for i := 0; i < len(runs) && err == nil && logErr == nil; i++ {
		err = bench.Run(ctx, server, runs[i].WithSettings(b.device.Settings), b.options, func(r bench.Result) {
			for _, interval := range r.Intervals {
				if logErr == nil {
					logErr = log.Append(r.Label(), interval.Start, interval.End, interval.Samples)
				}
			}
			r.Intervals = nil
			onResult(r)
		})
	}
	return err
}

// compareWithBaseline fills in report.Baseline, and returns an error if a metric has regressed.
func (b *benchCommand) compareWithBaseline(cmd *cobra.Command, baseline, report *bench.Report) error {
	regressedCount := 0
	for _, r := range report.Results {
		changes := bench.Compare(baseline.Results, &r, b.threshold)
		if changes == nil {
			fmt.Fprintf(cmd.ErrOrStderr(), "dpeng: %s has no %s\n", b.baselinePath, r.Label())
		}
		for _, c := range changes {
			if c.Regressed {
				regressedCount++
			}
		}
		report.Baseline = append(report.Baseline, changes...)
	}
	switch {
	case len(report.Baseline) == 0:
		return bench.BadInput(fmt.Errorf("%s: nothing to compare: run the tests that the file contains", b.baselinePath))
	case regressedCount > 0:
		return fmt.Errorf("%d of %d metrics regressed by more than %.4g%% against %s", regressedCount, len(report.Baseline), 100*b.threshold, b.baselinePath)
	}
	return nil
}
