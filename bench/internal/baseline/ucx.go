package baseline

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// ucxTimeout is the time that a ucx_perftest run may take beyond the sample duration.
const ucxTimeout = 30 * time.Second

// ucxRun is one test of ucx_perftest in one environment.
type ucxRun struct {
	program       string
	test          string
	env           []string
	size          int
	cpus          CPUs
	isLatencyTest bool
	rate          float64 // iterations per second in the last run; ucx_perftest has no duration option
}

func newUCXVariants(row Row, cfg Config) (variants []variant) {
	for _, test := range ucxTests[row.Test] {
		for _, env := range row.Link.UCX {
			u := &ucxRun{
				program: cfg.UCXPerftest, test: test, env: strings.Fields(env),
				size: row.Size, cpus: cfg.CPUs, isLatencyTest: row.Test.IsLatency(),
			}
			variants = append(variants, variant{test + " " + env, u.measure})
		}
	}
	return variants
}

func (u *ucxRun) measure(ctx context.Context, d time.Duration) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, d+ucxTimeout)
	defer cancel()
	for {
		n := min(2000, 32<<20/u.size) // The first run calibrates u.rate.
		if u.rate > 0 {
			n = max(10, int(u.rate*d.Seconds()))
		}
		switch result, err := u.runIterations(ctx, n); {
		case err != nil:
			return 0, err
		case float64(n)/u.rate < d.Seconds()/2: // The run was too short; repeat it with the new u.rate.
		case u.isLatencyTest:
			return result.medianNanos, nil
		default:
			return result.rate, nil
		}
	}
}

// runIterations runs a server and a client, for n iterations after a warm-up.
func (u *ucxRun) runIterations(ctx context.Context, n int) (ucxResult, error) {
	port, err := findFreePort()
	if err != nil {
		return ucxResult{}, err
	}
	ctx, stopServer := context.WithCancel(ctx)
	defer stopServer()
	server := u.newCommand(ctx, u.cpus[1], port)
	if err := server.Start(); err != nil {
		return ucxResult{}, err
	}
	args := strings.Fields(fmt.Sprintf("127.0.0.1 -t %s -s %d -n %d -w %d -f -v", u.test, u.size, n, n/4+1))
	var output []byte
	for {
		output, err = u.newCommand(ctx, u.cpus[0], port, args...).CombinedOutput()
		// Retry until the server listens: with its output on a pipe, it does not announce that.
		if err == nil || !bytes.Contains(output, []byte("Connection refused")) {
			break
		}
	}
	if err != nil {
		stopServer()
	}
	if err := errors.Join(err, server.Wait()); err != nil {
		return ucxResult{}, fmt.Errorf("%s -t %s: %w: %s", u.program, u.test, err, bytes.TrimSpace(output))
	}

	result, err := parseUCX(string(output))
	u.rate = result.rate
	if u.isLatencyTest {
		u.rate /= 2 // ucx_perftest counts both messages of a round trip.
	}
	return result, err
}

func (u *ucxRun) newCommand(ctx context.Context, cpu, port int, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, u.program, append(args, "-c", strconv.Itoa(cpu), "-p", strconv.Itoa(port))...)
	cmd.Env = append(append(os.Environ(), "LC_ALL=C"), u.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func findFreePort() (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// A ucxResult covers the whole run. Bandwidth is derived from rate, which
// avoids UCX's megabyte of 2^20 bytes.
type ucxResult struct {
	medianNanos float64
	rate        float64 // messages per second
}

// parseUCX reads the output of ucx_perftest -f -v: a CSV header and one record,
// among any warnings.
func parseUCX(output string) (ucxResult, error) {
	var header []string
	for line := range strings.Lines(output) {
		fields := strings.Split(strings.TrimSpace(line), ",")
		if fields[0] == "iterations" {
			header = fields
		}
		parseColumn := func(name string) float64 {
			i := slices.Index(header, name)
			if i < 0 || len(fields) != len(header) {
				return math.NaN()
			}
			if value, err := strconv.ParseFloat(strings.TrimSpace(fields[i]), 64); err == nil && value < 1e15 {
				return value
			}
			return math.NaN()
		}
		if f := (ucxResult{parseColumn("50.0_percentile_lat") * 1e3, parseColumn("overall_mr")}); f.medianNanos >= 0 && f.rate > 0 {
			return f, nil
		}
	}
	return ucxResult{}, fmt.Errorf("ucx_perftest printed %.300q, expected a CSV record with 50.0_percentile_lat and overall_mr", output)
}
