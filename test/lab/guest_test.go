//go:build lab

package lab_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

const (
	// guestLifetime is the time limit of a guest.
	guestLifetime = 20 * time.Minute
	// guestTimeout bounds a wait for the guest, which is emulated and may share its CPU.
	guestTimeout = 2 * time.Minute
	// pollInterval keeps such a wait from starving the guest of CPU time.
	pollInterval = 10 * time.Millisecond
)

// A guest is a virtual machine with an rxe device.
type guest struct {
	link
	host            *netlab.Host // the network namespace that the guest's link connects to
	sharedDirectory string       // mounted at the same path on the host and in the guest
	jobCount        int
	lastPort        uint16
	exited          chan struct{}
}

// bootGuest returns a guest that is ready for jobs. It shuts down when the test finishes.
func bootGuest(t *testing.T, l link) *guest {
	t.Helper()
	for _, tool := range []string{"qemu-system-x86_64", "busybox", "cpio", "ip", "rdma", "ibv_rc_pingpong"} {
		assert.SkipUnless(t, tool, assert.Err(exec.LookPath(tool)) == nil)
	}
	g := &guest{link: l, host: netlab.NewHost(t), sharedDirectory: t.TempDir(), lastPort: 18515, exited: make(chan struct{})}
	serve := assert.Must(os.ReadFile("testdata/serve.sh"))(t)
	script := assert.Must(exec.LookPath("./rxe-guest"))(t)
	if out, err := exec.Command(script, "-f").CombinedOutput(); err != nil {
		t.Fatalf("fetch the guest's kernel: %v\n%s", err, out)
	}
	cmd := exec.Command(script, "-n", "-s", g.sharedDirectory,
		"-m", strconv.Itoa(l.interfaceMTU), "-t", fmt.Sprint(guestLifetime.Seconds()), "-g", string(serve))
	cmd.Env = append(os.Environ(), "TMPDIR="+t.TempDir())
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	g.host.Start(cmd)
	go func() {
		defer close(g.exited)
		if err := cmd.Wait(); err != nil {
			t.Errorf("rxe-guest: %v", err)
		}
	}()
	t.Cleanup(func() {
		err := os.WriteFile(filepath.Join(g.sharedDirectory, "stop"), nil, 0o600)
		<-g.exited
		assert.OK(t, err)
	})
	g.waitUntil(t, "the guest to boot", func() bool { return fileExists(filepath.Join(g.sharedDirectory, "ready")) })
	return g
}

func fileExists(path string) bool { return assert.Err(os.Stat(path)) == nil }

// waitUntil fails the test unless done returns true within guestTimeout.
func (g *guest) waitUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for timeout := time.After(guestTimeout); !done(); {
		select {
		case <-time.After(pollInterval):
		case <-timeout:
			t.Fatalf("timed out waiting for %s", what)
		case <-g.exited:
			t.Fatalf("the guest exited while the test waited for %s", what)
		}
	}
}

// A job is a shell command in a guest.
type job struct {
	t          *testing.T
	guest      *guest
	pathPrefix string // of its .cmd, .out and .status files
}

// launchJob starts command in the guest, in the shared directory.
func (g *guest) launchJob(t *testing.T, command string) job {
	t.Helper()
	g.jobCount++
	j := job{t, g, filepath.Join(g.sharedDirectory, strconv.Itoa(g.jobCount))}
	assert.OK(t, os.WriteFile(j.pathPrefix+".new", []byte(command), 0o600))
	assert.OK(t, os.Rename(j.pathPrefix+".new", j.pathPrefix+".cmd"))
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("in the guest: %s\n%s", command, j.output())
		}
	})
	return j
}

// startJob launches a job, and returns its wait method.
func (g *guest) startJob(t *testing.T, command string) (wait func() string) {
	t.Helper()
	return g.launchJob(t, command).wait
}

func (j job) read(suffix string) string {
	text, _ := os.ReadFile(j.pathPrefix + suffix) // A missing file reads as empty.
	return string(text)
}

// output returns what the job has printed so far.
func (j job) output() string { return j.read(".out") }

func (j job) hasExited() bool { return strings.HasSuffix(j.read(".status"), "\n") }

// wait waits for the job to succeed, and returns what it printed.
func (j job) wait() string {
	j.t.Helper()
	j.guest.waitUntil(j.t, "a command to exit", j.hasExited)
	assert.Equal(j.t, "exit status", j.read(".status"), "0\n")
	return j.output()
}

// newPort returns a TCP port that no test has used, on the host or in the guest.
func (g *guest) newPort() uint16 {
	g.lastPort++
	return g.lastPort
}

// dial connects to a TCP port of the guest, retrying until it has a listener.
func (g *guest) dial(t *testing.T, port uint16) (conn net.Conn) {
	t.Helper()
	g.waitUntil(t, "a listener in the guest", func() bool {
		var err error
		g.host.Do(func() {
			conn, err = net.DialTimeout("tcp", netip.AddrPortFrom(ipv4.guest, port).String(), guestTimeout)
		})
		return err == nil
	})
	return closeAtCleanup(t, conn)
}

// listen listens on a TCP port of the host. accept returns the first connection.
func (g *guest) listen(t *testing.T, port uint16) (accept func() net.Conn) {
	t.Helper()
	var l *net.TCPListener
	var err error
	g.host.Do(func() { l, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(ipv4.host, port))) })
	assert.OK(t, err)
	closeAtCleanup(t, l)
	return func() net.Conn { return closeAtCleanup(t, assert.Must(l.Accept())(t)) }
}

type socket interface {
	SetDeadline(time.Time) error
	Close() error
}

// closeAtCleanup sets a deadline on s, and closes it when the test finishes.
func closeAtCleanup[S socket](t *testing.T, s S) S {
	t.Helper()
	t.Cleanup(func() { assert.OK(t, s.Close()) })
	assert.OK(t, s.SetDeadline(time.Now().Add(guestTimeout)))
	return s
}
