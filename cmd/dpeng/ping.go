package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench/ping"
	"github.com/dpeng/dpeng/engine"
)

// pingCommand holds the flags of "dpeng ping".
type pingCommand struct {
	device  deviceFlags
	options ping.Options
	port    uint16
	listen  bool
	quiet   bool
	json    bool
}

// routeFlags are the device flags that ping rejects, because RDMA-CM derives the port
// and GID from the route.
var routeFlags = []string{"ib-port", "gid-index"}

func newPingCommand() *cobra.Command {
	p := new(pingCommand)
	cmd := &cobra.Command{
		Use:   "ping HOST",
		Short: "Check that a peer is reachable and transfers data correctly",
		Long: `Check that a peer is reachable and transfers data correctly.

It connects with RDMA-CM. In each ping the server reads a buffer and writes it
back, and the client compares every byte. Either side may be rdma-core's rping.`,
		Example: `  dpeng ping --listen -d udp:eth0       # on the server; an address to bind may follow
  dpeng ping -d udp:eth0 -C 3 SERVER    # on the client
  dpeng ping localhost                  # on shm`,
		Args: p.checkUsage,
		RunE: wrapRunErrors(p.run),
	}
	f, o := cmd.Flags(), &p.options
	f.SortFlags = false
	p.device.defineFlags(f)
	for _, name := range routeFlags {
		f.Lookup(name).Hidden = true
	}
	f.Uint16VarP(&p.port, "port", "p", ping.DefaultPort, "RDMA-CM service port")
	f.VarP(newValue(&o.Count, "N", parseCount), "count", "C", "number of pings to send, or with --listen, to serve (default until interrupted)")
	f.VarP(newValue(&o.Size, "SIZE", parsePingSize), "size", "S", "payload size in bytes (default 64)")
	f.Var(newValue(&o.Interval, "TIME", parseDuration), "interval", "time between pings (default 1s, or none with -C)")
	f.Var(newValue(&o.Timeout, "TIME", parseDuration), "timeout", "timeout for connecting, and for each ping (default 10s)")
	f.BoolVarP(&p.quiet, "quiet", "q", false, "print only the summary")
	f.BoolP("validate", "V", false, "ignored, because every ping is validated")
	f.BoolVar(&p.json, "json", false, "print one JSON document")
	f.BoolVar(&p.listen, "listen", false, "run as the server, for pings of any size")
	return cmd
}

func parsePingSize(text string) (int, error) {
	size, err := parseSize[int](text)
	if size > ping.MaxSize {
		return 0, errors.New("expected 1MiB or less")
	}
	return size, err
}

func (p *pingCommand) checkUsage(cmd *cobra.Command, args []string) error {
	clientFlags := []string{"interval", "timeout", "quiet", "json"}
	switch i := slices.IndexFunc(clientFlags, cmd.Flags().Changed); {
	case len(args) > 1:
		return fmt.Errorf("unexpected argument %q after the host", args[1])
	case slices.ContainsFunc(routeFlags, cmd.Flags().Changed):
		return errors.New("ping does not accept -i or -x: the route to the host determines the port and the GID")
	case p.listen && i >= 0:
		return fmt.Errorf("--%s is for the client", clientFlags[i])
	case len(args) == 0 && !p.listen:
		return errors.New("name the host to ping, or run as the server with --listen")
	case len(args) == 1 && hasPort(args[0]):
		return fmt.Errorf("%q has a port: give that with -p", args[0])
	}
	return nil
}

func hasPort(host string) bool {
	_, _, err := net.SplitHostPort(host)
	return err == nil
}

func (p *pingCommand) run(cmd *cobra.Command, args []string) (err error) {
	address := joinHostPort(strings.Join(args, ""), p.port)
	if err := p.device.load(cmd.Flags()); err != nil {
		return err
	}
	p.device.Engine.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	e, err := engine.Open(p.device.Engine)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close(context.Background())) }()

	if !p.listen {
		return p.runClient(cmd.Context(), e, address, cmd.OutOrStdout())
	}
	listener, err := e.Listen(address)
	if err != nil {
		return err
	}
	logger := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	return ping.Serve(cmd.Context(), e, listener, ping.ServerOptions{Count: p.options.Count, Logger: logger})
}

// runClient pings address, and prints the summary of the completed pings even after an
// error or interrupt.
func (p *pingCommand) runClient(ctx context.Context, e *engine.Engine, address string, out io.Writer) error {
	if p.options.Count == 0 && p.options.Interval == 0 {
		p.options.Interval = time.Second
	}
	r, err := ping.Run(ctx, e, address, p.options, func(r ping.Result, elapsed time.Duration) {
		if !p.quiet && !p.json {
			fmt.Fprintf(out, "%d bytes from %v: ping %d, %.1f µs\n", r.Size, r.Remote, r.Pings, toMicroseconds(elapsed))
		}
	})
	switch {
	case r.Pings == 0 && ctx.Err() != nil:
		return errors.New("interrupted before the server responded")
	case r.Pings == 0:
		return err
	case errors.Is(err, context.Canceled):
		err = nil
	}
	if p.json {
		return errors.Join(err, printJSON(out, r))
	}
	_, printErr := fmt.Fprintf(out, "%d pings verified, MTU %d, min/mean/max %.1f/%.1f/%.1f µs\n",
		r.Pings, r.MTU, toMicroseconds(r.Min), toMicroseconds(r.Mean), toMicroseconds(r.Max))
	return errors.Join(err, printErr)
}
