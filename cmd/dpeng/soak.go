package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/soak"
)

// soakCommand holds the flags of "dpeng soak".
type soakCommand struct {
	config          soak.Config
	device          deviceFlags
	metrics         metricsFlag
	peers           string
	port            uint16
	hlogPath        string
	outputDirectory string
	json            bool
}

func newSoakCommand() *cobra.Command {
	s := new(soakCommand)
	cmd := &cobra.Command{
		Use:   "soak",
		Short: "Run a long mixed load, and verify every byte",
		Long: `Run a seeded mix of all operations and sizes over many QPs, which are created
and destroyed with their memory regions. Every byte is verified and every request
accounted for. The exit status is 1 on any mismatch, loss, duplicate, stall or leak.

Without --peers, the peer is a second process on this host. With it, start
the same command on every host of the list, and each loads all the others.`,
		Example: `  dpeng soak -D 8h -d mlx5_0 -o results
  dpeng soak -d udp --faults drop=1%,dup=1%,reorder=1%,corrupt=0.1%,flap=20s,kill=1m
  srun -N 16 sh -c 'dpeng soak -D 1h -d mlx5_0 --peers "$SLURM_JOB_NODELIST" -o results'
  dpeng report results/*`,
		Args: cobra.NoArgs,
		RunE: wrapRunErrors(s.run),
	}
	f, c := cmd.Flags(), &s.config
	f.SortFlags = false
	f.VarP(newValue(&c.Duration, "TIME", parseDuration), "duration", "D", "how long to run, such as 90s, 8h or 7d (default 1m)")
	s.device.defineFlags(f)
	f.VarP(newValue(&c.QPs, "N", parseCount), "qp", "q", "RC QPs to each peer (default 32 in all, and at least 2 to each)")
	f.VarP(newValue(&c.Size, "SIZE", parseSize), "size", "s", "largest message (default 1MiB)")
	f.Var(newValue(&c.Seed, "N", parseSeed), "seed", "repeat the requests of an earlier run (default a random one)")
	f.Var(newValue(&c.Stall, "TIME", parseDuration), "stall", "how long a QP may go without a completion (default 30s)")
	f.Var(faultsValue{c}, "faults", "for software links: drop=P, dup=P, reorder=P, corrupt=P, flap=TIME, down=TIME, kill=TIME")
	f.StringVar((*string)(&c.Defect), "plant", "", "inject a `DEFECT` to check that it is detected: flip, lose, double or leak")
	f.StringVar(&s.peers, "peers", "", "every host, this one included: a `LIST` such as a,b,node[01-16], or @FILE")
	f.Uint16VarP(&s.port, "port", "p", soak.DefaultPort, "TCP port of the peers that are listed without one")
	f.Var(newValue(&c.Wait, "TIME", parseDuration), "wait", "timeout for the peers to start (default 1m)")
	f.StringVarP(&s.outputDirectory, "output", "o", "", "keep HOST.json and HOST.hlog up to date in `DIRECTORY`")
	f.StringVar(&s.hlogPath, "hlog", "", "append the samples of each interval to `FILE`, as an HdrHistogram log")
	s.metrics.defineFlags(f)
	f.BoolVar(&s.json, "json", false, "print one JSON document")
	cmd.MarkFlagsMutuallyExclusive("output", "hlog")
	return cmd
}

func (s *soakCommand) run(cmd *cobra.Command, _ []string) (err error) {
	if err := s.device.load(cmd.Flags()); err != nil {
		return err
	}
	cfg, e := s.config, s.device.Engine
	cfg.Adapter, cfg.Pollers, cfg.Spin, cfg.Batch = s.device.adapter(), e.Pollers, e.Spin, e.Batch
	if cmd.Flags().Changed("peers") {
		if cfg.Peers, err = soak.LoadPeers(s.peers, s.port); err != nil {
			return err
		}
	}
	stopMetrics, err := s.metrics.serve(cmd.Context(), cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	defer stopMetrics()
	files := &soakFiles{outputDirectory: s.outputDirectory, logPath: s.hlogPath}
	progress := newSoakProgress(cmd.ErrOrStderr(), cfg.Duration)
	cfg.Watch = s.metrics.setEngine
	cfg.Opened = func(r *soak.Result) (*hlog.Writer, error) {
		progress.start(r)
		return files.open(r)
	}
	cfg.Progress = func(r *soak.Result) {
		progress.update(r)
		files.saveIfDue(r)
	}
	result, err := soak.Run(cmd.Context(), cfg)
	progress.clearBar()
	err = errors.Join(err, files.close(result))
	switch {
	case result == nil:
		return err
	case s.json:
		err = errors.Join(err, printJSON(cmd.OutOrStdout(), result))
	default:
		err = errors.Join(err, printSoak(cmd.OutOrStdout(), result))
	}
	if result.Ops == 0 && len(result.Failures) == 0 {
		err = errors.Join(err, errors.New("the soak ended before anything was verified"))
	}
	return errors.Join(result.Err(), err)
}

func parseSeed(text string) (uint64, error) {
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil || n == 0 {
		return 0, errors.New("expected an integer, 1 or more")
	}
	return n, nil
}

// faultsValue is the flag that lists faults. It may be given more than once.
type faultsValue struct{ *soak.Config }

func (faultsValue) String() string { return "" }

func (faultsValue) Type() string { return "LIST" }

func (v faultsValue) Set(list string) error {
	f := &v.Faults
	probabilities := map[string]*float64{"drop": &f.Drop, "dup": &f.Duplicate, "reorder": &f.Reorder, "corrupt": &f.Corrupt}
	durations := map[string]*time.Duration{"flap": &f.Flap, "down": &f.Down, "kill": &v.Kill}
	for item := range strings.SplitSeq(strings.Trim(list, ", "), ",") {
		name, text, _ := strings.Cut(item, "=")
		name, text = strings.ToLower(strings.TrimSpace(name)), strings.TrimSpace(text)
		var err error
		switch {
		case probabilities[name] != nil:
			// Require the percent sign: 0.01 could mean a fraction or a percentage.
			if *probabilities[name], err = parsePercent(text); !strings.HasSuffix(text, "%") && text != "0" || *probabilities[name] > 1 {
				err = errors.New("expected a value from 0% to 100%, with the percent sign")
			}
		case durations[name] != nil:
			*durations[name], err = parseDuration(text)
		default:
			err = errors.New("no such fault, expected drop, dup, reorder, corrupt, flap, down or kill")
		}
		if err != nil {
			return fmt.Errorf("%.40q: %w", name, err)
		}
	}
	return nil
}
