package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/hw"
)

const defaultBenchPort = 18515

// benchCommand holds the flags of "dpeng bench".
type benchCommand struct {
	params       bench.Params
	options      bench.Options
	device       deviceFlags
	metrics      metricsFlag
	port         uint16
	pcapPath     string
	hlogPath     string
	baselinePath string
	threshold    float64
	listen       bool
	json         bool
	reportGbits  bool
}

var (
	// listenFlags are the flags that apply with --listen. The client sends all other parameters.
	listenFlags = []string{
		"listen", "ib-dev", "ib-port", "gid-index", "port", "cpus", "format",
		"direct", "config", "pcap", "metrics", "CPU-freq", "cpuprofile",
	}
	// singleTestFlags require a TEST argument, because they do not apply to every test of the suite.
	singleTestFlags = []string{"size", "all", "qp", "connection", "inline_size", "post_list", "cq-mod", "bidirectional", "cpuprofile"}
)

func newBenchCommand() *cobra.Command {
	b := &benchCommand{threshold: 0.1}
	cmd := &cobra.Command{
		Use:   "bench [TEST [HOST]]",
		Short: "Measure latency and bandwidth",
		Long: `Measure latency and bandwidth, with perftest's flags.

TEST is send-lat, send-bw, write-lat, write-bw, read-lat, read-bw, atomic-lat
or atomic-bw. Without it, a short standard suite runs. Without HOST, the
server is a second process on this host.`,
		Example: `  dpeng bench
  dpeng bench send-lat -s 64 --cpus 0,1
  dpeng bench write-bw -d udp -n 10 --pcap write.pcapng
  dpeng bench read-bw -s 4k --rate 100k -D 60 --hlog read.hlog
  dpeng bench --baseline old.json
  dpeng bench --listen                 # on the server; an address to bind may follow
  dpeng bench write-bw -a SERVER       # on the client`,
		Args:              b.checkUsage,
		ValidArgsFunction: completeTest,
		RunE:              wrapRunErrors(b.run),
	}
	b.defineFlags(cmd.Flags())
	return cmd
}

func (b *benchCommand) defineFlags(f *pflag.FlagSet) {
	p, o := &b.params, &b.options
	f.SortFlags = false
	b.device.defineFlags(f)
	f.Uint16VarP(&b.port, "port", "p", defaultBenchPort, "TCP port of the server")
	f.VarP(newValue(&p.Size, "SIZE", parseSize), "size", "s", "message size (default 2 for latency, 64KiB for bandwidth)")
	f.BoolVarP(&p.AllSizes, "all", "a", false, "run sizes from 2 bytes to 8MiB")
	f.VarP(newValue(&p.Iterations, "N", parseCount), "iters", "n", "operations on each QP")
	f.VarP(newValue(&p.Duration, "TIME", parseDuration), "duration", "D", "time to measure each size (default 1s)")
	f.VarP(newValue(&p.QPs, "N", parseCount), "qp", "q", "number of QPs (default 1)")
	f.VarP(newValue(&p.TxDepth, "N", parseCount), "tx-depth", "t", "outstanding work requests on each QP (default 512, within 64MiB)")
	f.VarP(newValue(&p.MTU, "SIZE", parseSize), "mtu", "m", "path MTU, 256 to 4096 (default the smaller of the two ports')")
	f.VarP(newValue(&p.Type, "TYPE", parseConnection), "connection", "c", "RC, UC or UD (default RC)")
	f.VarP(newValue(&p.Inline, "SIZE", parseInline), "inline_size", "I", "largest message to post inline (default 64 for latency on hardware, else 0)")
	f.VarP(newValue(&p.PostList, "N", parseCount), "post_list", "l", "work requests per post (default up to 64)")
	f.VarP(newValue(&p.SignalEvery, "N", parseCount), "cq-mod", "Q", "work requests per completion (default the post list)")
	f.BoolVarP(&p.Bidirectional, "bidirectional", "b", false, "measure bandwidth in both directions at once")
	f.BoolVarP(&p.Events, "events", "e", false, "sleep on completion events instead of polling")
	f.BoolVarP(&p.CM, "rdma_cm", "R", false, "connect the QPs through the connection manager")
	f.BoolP("CPU-freq", "F", false, "ignored; accepted for compatibility with perftest")
	f.BoolVar(&b.reportGbits, "report_gbits", false, "print bandwidth in Gb/s instead of MiB/s")
	f.StringVar((*string)(&p.API), "api", string(bench.Actor), "API level to measure: actor or direct")
	f.Var(newValue(&o.CPUs, "A,B", parseCPUs), "cpus", "pin the client to CPU A and the server to CPU B")
	f.BoolVar(&p.Verify, "verify", false, "check every byte of every message")
	f.Var(newValue(&p.Rate, "N", parseRate), "rate", "offer N requests per second, such as 50k, and measure latency from each request's scheduled time")
	f.StringVar(&b.hlogPath, "hlog", "", "write the samples over time to `FILE`, as an HdrHistogram log")
	f.StringVar(&b.baselinePath, "baseline", "", "compare with the --json output in `FILE`, and exit 1 on a regression")
	f.Var(newValue(&b.threshold, "PERCENT", parsePercent), "threshold", "largest tolerated regression against the baseline (default 10%)")
	f.StringVar(&b.pcapPath, "pcap", "", "write the packets that this process sends and receives to `FILE`, as pcapng")
	b.metrics.defineFlags(f)
	f.BoolVar(&b.json, "json", false, "print one JSON document")
	f.BoolVar(&b.listen, "listen", false, "run as the server, for one client at a time")
	f.StringVar(&o.CPUProfile, "cpuprofile", "", "write `PREFIX`.client.pprof and PREFIX.server.pprof")
	f.Lookup("cpuprofile").Hidden = true
}

// checkUsage rejects the arguments and flags that would have no effect.
func (b *benchCommand) checkUsage(cmd *cobra.Command, args []string) (err error) {
	switch {
	case len(args) > 2:
		return fmt.Errorf("unexpected argument %q after the test and the host", args[2])
	case b.listen && (len(args) > 1 || len(args) == 1 && slices.Contains(bench.Tests(), bench.Test(args[0]))):
		return fmt.Errorf("--listen accepts only an address to bind, not %q: the client selects the test", strings.Join(args, " "))
	case b.metrics.address != "" && b.params.API == bench.Direct:
		return errors.New("--metrics needs an engine, and --api direct has none")
	case b.baselinePath == "" && cmd.Flags().Changed("threshold"):
		return errors.New("--threshold needs --baseline")
	}
	cmd.Flags().Visit(func(f *pflag.Flag) {
		switch {
		case b.listen && !slices.Contains(listenFlags, f.Name):
			err = fmt.Errorf("--%s is for the client: the server receives the test parameters from the client", f.Name)
		case !b.listen && len(args) == 0 && slices.Contains(singleTestFlags, f.Name):
			err = fmt.Errorf("--%s needs a test: one of %v", f.Name, bench.Tests())
		}
	})
	return err
}

func (b *benchCommand) run(cmd *cobra.Command, args []string) error {
	if err := b.device.load(cmd.Flags()); err != nil {
		return err
	}
	stopMetrics, err := b.metrics.serve(cmd.Context(), cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	defer stopMetrics()
	b.options.Adapter = b.device.adapter()
	b.options.Watch = b.metrics.setEngine
	if b.pcapPath == "" {
		return b.runMode(cmd.Context(), cmd, args)
	}
	return runWithCapture(cmd.Context(), b.pcapPath, func(ctx context.Context, capture func(hw.LinkLayer, []byte)) error {
		b.options.Capture = capture
		return b.runMode(ctx, cmd, args)
	})
}

func (b *benchCommand) runMode(ctx context.Context, cmd *cobra.Command, args []string) error {
	switch {
	case b.listen:
		return b.serve(ctx, cmd, strings.Join(args, ""))
	case len(args) == 0:
		return b.measure(ctx, cmd, "", bench.Suite(b.params))
	}
	server := ""
	if len(args) == 2 {
		server = joinHostPort(args[1], b.port)
	}
	b.params.Test = bench.Test(args[0])
	return b.measure(ctx, cmd, server, []bench.Params{b.params})
}

func joinHostPort(host string, port uint16) string {
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

func (b *benchCommand) serve(ctx context.Context, cmd *cobra.Command, host string) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", joinHostPort(host, b.port))
	if err != nil {
		return err
	}
	b.options.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	return bench.Serve(ctx, listener, b.options)
}
