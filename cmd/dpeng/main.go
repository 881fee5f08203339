// Command dpeng lists, benchmarks, soak-tests and tunes RDMA devices, pings peers and
// decodes packet captures. Each subcommand parses its flags, calls a package such as
// bench or bench/soak, and prints the result as text or JSON.
package main

import (
	"context"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/hw"
)

// The exit statuses.
const (
	exitSuccess = 0
	exitFailure = 1
	exitUsage   = 2
)

func main() {
	bench.ServeIfChild()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // Restore the default handlers, so that a second signal terminates the process.
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "dpeng",
		Short:         "An RDMA data plane, with or without RDMA hardware",
		Version:       formatVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(newBenchCommand(), newDecodeCommand(), newPingCommand(), newDevicesCommand())
	root.AddCommand(newSoakCommand(), newTuneCommand(), newReportCommand())
	for _, cmd := range root.Commands() {
		registerFlagCompletions(cmd)
	}
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitSuccess
	}
	fmt.Fprintln(stderr, "dpeng:", err)
	switch {
	case !errors.As(err, new(runError)):
		fmt.Fprintf(stderr, "See '%s --help'.\n", cmd.CommandPath())
		return exitUsage
	case errors.Is(err, bench.ErrInput), errors.Is(err, hw.ErrNoDevice):
		return exitUsage
	default:
		return exitFailure
	}
}

// formatVersion returns the tag or commit that the go command stamped, and the platform.
func formatVersion() string {
	stamp := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok {
		stamp = info.Main.Version
	}
	return fmt.Sprintf("%s %s/%s", stamp, runtime.GOOS, runtime.GOARCH)
}

// A runError is an error from executing a command. Any other error is a usage error.
type runError struct{ error }

func (e runError) Unwrap() error { return e.error }

// wrapRunErrors returns a cobra RunE function that wraps the errors of run in runError.
func wrapRunErrors(run func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := run(cmd, args); err != nil {
			return runError{err}
		}
		return nil
	}
}

// jsonOptions defines the encoding of every JSON document of format 1: durations in
// nanoseconds, omitempty also omits 0 and false, map keys are sorted, a nil slice or
// map is null, HTML characters are escaped, and invalid UTF-8, which host names and
// error texts may contain, becomes U+FFFD.
var jsonOptions = json.JoinOptions(
	jsonv1.FormatDurationAsNano(true),
	jsonv1.OmitEmptyWithLegacySemantics(true),
	json.Deterministic(true),
	json.FormatNilSliceAsNull(true),
	json.FormatNilMapAsNull(true),
	jsontext.EscapeForHTML(true),
	jsontext.AllowInvalidUTF8(true),
)

// printJSON writes document, indented and followed by a newline, in one call to w.
func printJSON(w io.Writer, document any) error {
	text, err := json.Marshal(document, jsonOptions, jsontext.WithIndent("  "))
	if err != nil {
		return err
	}
	_, err = w.Write(append(text, '\n'))
	return err
}
