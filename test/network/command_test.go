package network_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// A program is the path of the dpeng command.
type program string

func buildProgram(t *testing.T) program {
	t.Helper()
	path := filepath.Join(t.TempDir(), "dpeng")
	out, err := exec.Command("go", "build", "-o", path, "../../cmd/dpeng").CombinedOutput()
	if err != nil {
		t.Fatalf("build dpeng: %v\n%s", err, out)
	}
	return program(path)
}

// A deviceNamer returns the name of the device to open on an interface.
type deviceNamer func(netlab.Interface) string

func udp4(e netlab.Interface) string { return fmt.Sprint("udp:", e.Addr(netlab.IPv4)) }
func udp6(e netlab.Interface) string { return fmt.Sprint("udp:", e.Addr(netlab.IPv6)) }
func eth(e netlab.Interface) string  { return "eth:" + e.Name }

func (b program) newBenchCommand(t *testing.T, args string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 2*assert.Timeout)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, string(b), strings.Fields("bench "+args)...)
}

// startServer starts a server at e, and returns once it listens.
func (b program) startServer(t *testing.T, e netlab.Interface, dev deviceNamer) {
	t.Helper()
	var log assert.Log
	cmd := b.newBenchCommand(t, "--listen -d "+dev(e))
	cmd.Stderr = io.MultiWriter(&log, t.Output())
	e.Start(cmd)
	assert.WaitUntil(t, "the server to listen", func() bool { return log.HasLine("listening") })
}

// A client is a running "dpeng bench TEST HOST".
type client struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
}

// startClient starts a client that checks every byte. args begins with the test.
func (b program) startClient(n *network, dev deviceNamer, args string) *client {
	n.t.Helper()
	c := &client{t: n.t}
	c.cmd = b.newBenchCommand(n.t, fmt.Sprintf("%s %v -d %s -n %d --verify --json", args, n.server.Addr(netlab.IPv4), dev(n.client), iterations))
	c.cmd.Stdout, c.cmd.Stderr = &c.stdout, &c.stderr
	n.client.Start(c.cmd)
	return c
}

// expectSuccess waits for the client, which must have done and verified every operation.
func (c *client) expectSuccess() {
	c.t.Helper()
	if err := c.cmd.Wait(); err != nil {
		c.t.Fatalf("%v: %v\n%s", c.cmd.Args[1:], err, &c.stderr)
	}
	var report bench.Report
	assert.OK(c.t, json.Unmarshal(c.stdout.Bytes(), &report))
	assert.Equal(c.t, "results", len(report.Results), 1)
	r, expected := report.Results[0], iterations
	if r.Bidirectional {
		expected *= 2
	}
	assert.Equal(c.t, "verified", r.Verified, true)
	assert.Equal(c.t, "operations done", r.Iterations, int64(expected))
}

// expectFailure waits for the client, which must fail and name the cause.
func (c *client) expectFailure(status int, cause string) {
	c.t.Helper()
	_ = c.cmd.Wait() // The exit status is checked below.
	if actual := c.cmd.ProcessState.ExitCode(); actual != status || !strings.Contains(c.stderr.String(), cause) {
		c.t.Fatalf("actual status %d, expected %d and %q in:\n%s", actual, status, cause, &c.stderr)
	}
}
