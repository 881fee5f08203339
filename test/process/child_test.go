// Package process tests engines in separate processes. Each is this test binary,
// run again as a [Node] and driven over its standard input and output.
package process

import (
	"errors"
	"fmt"
	"log"
	"math"
	"net/rpc"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

const nodeVariable = "DPENG_TEST_NODE"

func TestMain(m *testing.M) {
	if os.Getenv(nodeVariable) == "" {
		enginetest.Main(m)
	} else if err := serveRPC(); err != nil {
		log.Fatal(err)
	}
}

// A child is a running [Node].
type child struct {
	t        *testing.T
	cmd      *exec.Cmd
	client   *rpc.Client
	endpoint hw.Endpoint
	killed   bool
}

// options configure a child's process.
type options struct {
	env  []string
	cpus *unix.CPUSet
	user *syscall.Credential
}

// startChild runs a child. When the test ends it must exit cleanly, unless killed.
func startChild(t *testing.T, opts options) *child {
	t.Helper()
	cmd := exec.Command("/proc/self/exe") // Another user may have no access to the binary's directory.
	cmd.Env = append([]string{nodeVariable + "=1", "GORACE=atexit_sleep_ms=0"}, opts.env...)
	cmd.Dir, cmd.Stderr = "/", os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: opts.user, Pdeathsig: syscall.SIGKILL}
	pipes := pipePair{assert.Must(cmd.StdoutPipe())(t), assert.Must(cmd.StdinPipe())(t)}
	if opts.cpus != nil {
		defer pinThread(t, opts.cpus)() // The child inherits it.
	}
	assert.OK(t, cmd.Start())

	c := &child{t: t, cmd: cmd, client: rpc.NewClient(pipes)}
	t.Cleanup(func() {
		if t.Failed() {
			c.kill()
		}
		if err := errors.Join(c.client.Close(), cmd.Wait()); err != nil && !c.killed {
			t.Errorf("child: %v", err)
		}
	})
	return c
}

func pinThread(t *testing.T, cpus *unix.CPUSet) (restore func()) {
	t.Helper()
	runtime.LockOSThread()
	var old unix.CPUSet
	assert.OK(t, errors.Join(unix.SchedGetaffinity(0, &old), unix.SchedSetaffinity(0, cpus)))
	return func() {
		assert.OK(t, unix.SchedSetaffinity(0, &old))
		runtime.UnlockOSThread()
	}
}

// openChild runs a child with an engine on a device.
func openChild(t *testing.T, device string, opts options) *child {
	t.Helper()
	c := startChild(t, opts)
	c.endpoint = call[hw.Endpoint](c, "Open", device)
	return c
}

// connectChildren runs two children whose QPs are connected.
func connectChildren(t *testing.T, opts options) (a, b *child) {
	t.Helper()
	device := enginetest.NewShmDeviceName()
	a, b = openChild(t, device, opts), openChild(t, device, opts)
	call[None](a, "Connect", b.endpoint)
	call[None](b, "Connect", a.endpoint)
	return a, b
}

// tryCall calls a method of the child's Node.
func tryCall[T any](c *child, method string, arg any) (result T, err error) {
	c.t.Helper()
	err = assert.Receive(c.t, method, c.client.Go("Node."+method, arg, &result, nil).Done).Error
	return result, err
}

// call is tryCall for a call that must succeed.
func call[T any](c *child, method string, arg any) T {
	c.t.Helper()
	return assert.Must(tryCall[T](c, method, arg))(c.t)
}

func (c *child) register(r Region) hw.Remote { return call[hw.Remote](c, "Register", r) }

// registerZeroed registers zeroed memory with hw.FullAccess.
func (c *child) registerZeroed(size int) hw.Remote {
	return c.register(Region{Data: make([]byte, size), Access: hw.FullAccess})
}

func (c *child) readRegion(region hw.Remote) []byte { return call[[]byte](c, "ReadRegion", region) }

// unlimitedCount is the Count of a stream that runs until it fails.
const unlimitedCount = math.MaxUint64

func (c *child) startStream(s Stream) { call[None](c, "StartStream", s) }

// waitForProgress waits until more requests of the child's stream have succeeded.
func (c *child) waitForProgress() {
	c.t.Helper()
	if stats := call[StreamStats](c, "WaitForCompletions", uint64(4*streamDepth)); stats.Failure != hw.Success || stats.OrderError != "" {
		c.t.Fatalf("the stream failed: %+v", stats)
	}
}

// waitForStream waits until no request is outstanding, and checks that each completed once
// and in order.
func (c *child) waitForStream() StreamStats {
	c.t.Helper()
	stats := call[StreamStats](c, "WaitForCompletions", uint64(unlimitedCount))
	if stats.OrderError != "" || stats.Completed != stats.Posted {
		c.t.Fatalf("not every request completed once and in order: %+v", stats)
	}
	return stats
}

// runStream runs a stream whose requests must all succeed.
func (c *child) runStream(s Stream) {
	c.t.Helper()
	c.startStream(s)
	assert.Equal(c.t, "stream statistics", c.waitForStream(), StreamStats{Posted: s.Count, Completed: s.Count, Succeeded: s.Count})
}

func (c *child) waitForState(expected hw.State) {
	c.t.Helper()
	assert.WaitUntil(c.t, "state "+expected.String(), func() bool { return call[hw.State](c, "GetState", None{}) == expected })
}

func (c *child) waitForLog(parts ...string) {
	c.t.Helper()
	assert.WaitUntil(c.t, fmt.Sprintf("a log line with %q", parts), func() bool { return call[bool](c, "HasLogLine", parts) })
}

func (c *child) kill() {
	c.killed = true
	_ = c.cmd.Process.Kill() // It may be dead already.
}

// stop returns once every thread of the child has stopped.
func (c *child) stop() {
	c.t.Helper()
	assert.OK(c.t, c.cmd.Process.Signal(unix.SIGSTOP))
	assert.OK(c.t, unix.Waitid(unix.P_PID, c.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
}

func (c *child) resume() { assert.OK(c.t, c.cmd.Process.Signal(unix.SIGCONT)) }

// killAndWait kills the child, and returns when its addresses are free.
func (c *child) killAndWait() {
	c.kill()
	_ = c.cmd.Wait() // It reports the signal.
}
