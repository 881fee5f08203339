package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/bench/tune"
)

// tuneCommand holds the flags of "dpeng tune".
type tuneCommand struct {
	config tune.Config
	device deviceFlags
	output outputFlag
	port   uint16
	json   bool
}

func newTuneCommand() *cobra.Command {
	t := new(tuneCommand)
	cmd := &cobra.Command{
		Use:   "tune --p99 TIME [TEST [HOST]]",
		Short: "Find the settings with the highest rate within a latency objective",
		Long: `Find the settings with the highest rate within a latency objective, confirm
them against the defaults, and write them to a file for --config and for package
engine/config. It takes about a minute.

TEST and HOST are as for "dpeng bench". The default is send-bw, against a second
process on this host.`,
		Example: `  dpeng tune --p99 20us
  dpeng tune --p99 100us read-bw -s 4k -d udp:eth0 SERVER -o storage.toml`,
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: completeTest,
		RunE:              wrapRunErrors(t.run),
	}
	f, load := cmd.Flags(), &t.config.Load
	f.SortFlags = false
	f.Var(newValue(&t.config.P99, "TIME", parseLatency), "p99", "the objective: 99% of the requests complete within this time of their scheduled start")
	t.output.defineFlags(f, "dpeng.toml")
	t.device.defineFlags(f)
	f.Uint16VarP(&t.port, "port", "p", defaultBenchPort, `TCP port of the server, which is "dpeng bench --listen"`)
	f.VarP(newValue(&load.Size, "SIZE", parseSize), "size", "s", "message size (default 64)")
	f.VarP(newValue(&load.QPs, "N", parseCount), "qp", "q", "number of QPs (default 1)")
	f.VarP(newValue(&load.Duration, "TIME", parseDuration), "duration", "D", "length of one trial (default 200ms)")
	f.Var(newValue(&t.config.Options.CPUs, "A,B", parseCPUs), "cpus", "pin the client to CPU A and the server to CPU B")
	f.BoolVar(&t.json, "json", false, "print one JSON document")
	_ = cmd.MarkFlagRequired("p99") // It fails only for an unknown flag.
	return cmd
}

func (t *tuneCommand) run(cmd *cobra.Command, args []string) error {
	if err := errors.Join(t.device.load(cmd.Flags()), t.output.checkWritable(cmd.Flags())); err != nil {
		return err
	}
	cfg := t.config
	cfg.Options.Adapter = t.device.adapter()
	if len(args) > 0 {
		cfg.Load.Test = bench.Test(args[0])
	}
	if len(args) > 1 {
		cfg.Server = joinHostPort(args[1], t.port)
	}
	cfg.Progress = func(trial tune.Trial) {
		fmt.Fprintf(cmd.ErrOrStderr(), "%-12s %10d/s  p99 %10.1f µs  %s\n",
			trial.Stage, trial.Rate, toMicroseconds(trial.P99), map[bool]string{true: "pass", false: "fail"}[trial.Passed])
	}
	outcome, err := tune.Run(cmd.Context(), cfg)
	switch {
	case cmd.Context().Err() != nil:
		return errors.New("interrupted: nothing was confirmed, so nothing is written")
	case err != nil:
		return err
	}
	return t.writeOutcome(cmd, outcome)
}

// writeOutcome prints outcome and writes the configuration file. It prints even if the
// file cannot be written.
func (t *tuneCommand) writeOutcome(cmd *cobra.Command, outcome *tune.Outcome) error {
	settings, err := outcome.Settings.TOML()
	text := fmt.Appendf(nil, "# Written by dpeng tune.\n# %v\n%s", outcome, settings)
	switch {
	case err != nil:
		return err
	case t.json:
		err = printJSON(cmd.OutOrStdout(), outcome)
	case outcome.Status != tune.OutOfReach:
		_, err = cmd.OutOrStdout().Write(text)
	}
	if outcome.Status == tune.OutOfReach {
		return errors.Join(errors.New(outcome.String()), err)
	}
	return errors.Join(t.output.write(cmd, text), err)
}
