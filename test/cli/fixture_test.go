// Package cli_test builds the dpeng command and runs it as a user would.
package cli_test

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// waitTimeout bounds every wait, so that a hang fails the test that caused it.
const waitTimeout = time.Minute

var binaryPath string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "dpeng-cli")
	if err == nil {
		binaryPath = filepath.Join(dir, "dpeng")
		build := exec.Command("go", "build", "-o", binaryPath, "../../cmd/dpeng")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = build.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "build dpeng:", err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent(), goleak.Cleanup(func(status int) {
		_ = os.RemoveAll(dir)
		os.Exit(status)
	}))
}

// A syncBuffer may be read while a process writes to it. mu guards buf.
type syncBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (o *syncBuffer) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.Write(p)
}

func (o *syncBuffer) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buf.String()
}

// A process is dpeng in a process group of its own, as a shell would start it.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
}

func startCommand(t *testing.T, args string, env ...string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
	p := &process{t: t, cmd: exec.CommandContext(ctx, binaryPath, strings.Fields(args)...)}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.Env = append(os.Environ(), env...)
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cancel()
		_ = p.cmd.Wait() // The test may have waited already.
	})
	return p
}

// startOnHost is like startCommand, but in the network namespace of host.
func startOnHost(t *testing.T, host netlab.Interface, args string) (p *process) {
	t.Helper()
	host.Do(func() { p = startCommand(t, args) })
	return p
}

// startServerOnHost starts a bench server on host. serverArgs, appended to a client's
// command line, selects that server.
func startServerOnHost(t *testing.T, host netlab.Interface, args string) (server *process, serverArgs string) {
	t.Helper()
	server = startOnHost(t, host, "bench --listen "+args)
	server.waitForOutput(&server.stderr, "listening")
	return server, " " + host.Addr(netlab.IPv4).String()
}

// expectExit waits for the process, and checks its exit status and that stderr contains expectedMessage.
func (p *process) expectExit(status int, expectedMessage string) *process {
	p.t.Helper()
	_ = p.cmd.Wait() // The exit status is checked below.
	if actual := p.cmd.ProcessState.ExitCode(); actual != status || !strings.Contains(p.stderr.String(), expectedMessage) {
		p.t.Fatalf("%v: exit status is %d, expected %d and %q in:\n%s", p.cmd.Args[1:], actual, status, expectedMessage, &p.stderr)
	}
	return p
}

func (p *process) sendSignal(pid int, sig syscall.Signal) {
	p.t.Helper()
	if err := syscall.Kill(pid, sig); err != nil {
		p.t.Fatal(err)
	}
}

// interrupt sends SIGINT to the process group, as Ctrl-C does.
func (p *process) interrupt() { p.sendSignal(-p.cmd.Process.Pid, syscall.SIGINT) }

func (p *process) decodeJSON(document any) {
	p.t.Helper()
	if err := json.Unmarshal([]byte(p.stdout.String()), document, json.MatchCaseInsensitiveNames(true)); err != nil {
		p.t.Fatalf("%v in:\n%s", err, &p.stdout)
	}
}

type benchReport struct {
	Format  int
	Host    map[string]any
	Results []map[string]any
}

func (p *process) decodeReport() (r benchReport) {
	p.t.Helper()
	p.decodeJSON(&r)
	return r
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", description)
		}
	}
}

// waitForOutput waits until pattern matches o, and returns the last group of the first match.
func (p *process) waitForOutput(o *syncBuffer, pattern string) string {
	p.t.Helper()
	var match []string
	compiled := regexp.MustCompile(pattern)
	defer func() {
		if match == nil {
			p.t.Logf("the output was:\n%s", o)
		}
	}()
	waitUntil(p.t, pattern, func() bool {
		match = compiled.FindStringSubmatch(o.String())
		return match != nil
	})
	return match[len(match)-1]
}

// readProcStatus returns a field of /proc/PID/status, or "" if the process does not exist.
func readProcStatus(pid int, field string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(text), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

func hasExited(pid int) bool {
	state := readProcStatus(pid, "State")
	return state == "" || state[0] == 'Z'
}

// findChildPID returns the PID of the child process, which must be running.
func (p *process) findChildPID() int {
	p.t.Helper()
	entries, err := os.ReadDir("/proc")
	for _, e := range entries {
		if pid, _ := strconv.Atoi(e.Name()); readProcStatus(pid, "PPid") == strconv.Itoa(p.cmd.Process.Pid) {
			return pid
		}
	}
	p.t.Fatalf("no child process (%v)", err)
	return 0
}
