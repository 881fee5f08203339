// Command nvmet serves a file as an NVMe over Fabrics RDMA target.
//
//	nvmet -d udp:10.77.0.1 --file vol.img --size 1GiB --nqn nqn.2026-01.example:vol
//
// It is also an example of a dpeng server. target.go accepts connections, and
// queue.go is the actor that serves one. The other files implement NVMe.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"unicode"

	"github.com/docker/go-units"
	"github.com/spf13/pflag"

	"github.com/dpeng/dpeng/engine"
)

type options struct {
	device, file, nqn string
	hosts             []string
	size              int64
	port              uint16
}

func main() {
	o, err := parseFlags(os.Args[1:], os.Stdout)
	if errors.Is(err, pflag.ErrHelp) {
		return
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "nvmet:", err)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal terminates the process.
	if err := run(ctx, o, slog.New(slog.NewTextHandler(os.Stderr, nil))); err != nil {
		fmt.Fprintln(os.Stderr, "nvmet:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options, log *slog.Logger) (err error) {
	e, err := engine.Open(engine.Config{Device: o.device, Logger: log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close(context.Background())) }()
	listener, err := e.Listen(fmt.Sprint(":", o.port))
	if err != nil {
		return err
	}
	v, err := openVolume(o.file, o.size, log)
	if err != nil {
		return err
	}
	log.Info("listening", "device", o.device, "port", listener.Addr().Port(), "nqn", o.nqn, "bytes", v.blocks*blockSize)
	t := &target{engine: e, volume: v, nqn: o.nqn, hosts: o.hosts, log: log}
	return errors.Join(t.serve(ctx, listener), v.close())
}

func parseFlags(args []string, help io.Writer) (o options, err error) {
	flags := pflag.NewFlagSet("nvmet", pflag.ContinueOnError)
	flags.SetOutput(help)
	flags.StringVarP(&o.device, "device", "d", "udp", "the RDMA device, such as udp:10.0.0.5 or mlx5_0")
	flags.Uint16VarP(&o.port, "port", "p", 4420, "the service port")
	flags.StringVar(&o.file, "file", "", "the file to serve")
	size := flags.String("size", "", "create the file, or grow it, to this size, such as 1GiB; it is never shrunk")
	flags.StringVar(&o.nqn, "nqn", "", "the subsystem's name")
	flags.StringArrayVar(&o.hosts, "allow-host", nil, "serve only the host with this `NQN`; may be repeated (default any host)")
	switch err := flags.Parse(args); {
	case err != nil:
		return o, err
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.file == "" || o.nqn == "":
		return o, errors.New("--file and --nqn are required: see --help")
	case o.nqn == discoveryNQN:
		return o, errors.New("--nqn is the name of the discovery service")
	}
	for _, nqn := range append([]string{o.nqn}, o.hosts...) {
		if nqn == "" || len(nqn) > maxNQN || strings.ContainsFunc(nqn, func(r rune) bool { return r == ',' || r == ' ' || !unicode.IsPrint(r) }) {
			return o, fmt.Errorf("%q is not a valid NQN: expected 1 to %d bytes, with no space or comma", nqn, maxNQN)
		}
	}
	if flags.Changed("size") {
		if o.size, err = units.RAMInBytes(*size); err != nil || o.size <= 0 || o.size%blockSize != 0 {
			return o, fmt.Errorf("--size is %q, expected a multiple of %d bytes, such as 1GiB", *size, blockSize)
		}
	}
	return o, nil
}
