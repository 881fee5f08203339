// Package child runs a function in a second process of the same executable.
//
// The parent passes the settings as JSON on the command line, and a listening
// socket as descriptor 3, through which the two processes get one loopback TCP
// connection. The child exits when its standard input closes, so it never outlives
// its parent.
package child

import (
	"bytes"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
)

// exitTimeout is how long [Process.Close] waits before it kills the child.
const exitTimeout = 3 * time.Second

// entryPoints maps each role's flag to its function. It is written only during
// package initialization.
var entryPoints = map[string]func(encodedSettings string) error{}

// A Role is a function that a child can run, with settings of type T.
type Role[T any] struct {
	// flag marks the child's command line. A program that does not call Main rejects it
	// as an unknown flag, instead of starting children recursively.
	flag string
}

// Register defines a role. Call it during package initialization, with a unique name.
func Register[T any](name string, run func(conn net.Conn, settings T) error) Role[T] {
	role := Role[T]{"--child-" + name}
	entryPoints[role.flag] = func(encodedSettings string) error {
		var settings T
		if err := json.Unmarshal([]byte(encodedSettings), &settings, harness.JSONOptions); err != nil {
			return err
		}
		conn, err := acceptParent()
		if err != nil {
			return err
		}
		return run(conn, settings)
	}
	return role
}

// Main runs a registered role and exits, if this process is a child. Otherwise it
// returns immediately.
func Main() {
	if len(os.Args) != 3 || entryPoints[os.Args[1]] == nil {
		return
	}
	// The parent handles interrupts. When it exits for any reason, the kernel closes
	// the child's standard input.
	signal.Ignore(os.Interrupt, syscall.SIGTERM)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	if err := entryPoints[os.Args[1]](os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func acceptParent() (net.Conn, error) {
	inherited := os.NewFile(3, "listener")
	listener, err := net.FileListener(inherited)
	if err != nil {
		return nil, err
	}
	conn, err := listener.Accept()
	return conn, errors.Join(err, listener.Close(), inherited.Close())
}

// A Process is a running child.
type Process struct {
	Conn *net.TCPConn

	cmd    *exec.Cmd
	stderr bytes.Buffer
}

// Start starts a child in the role. The child inherits the caller's CPU affinity.
func (r Role[T]) Start(settings T) (*Process, error) {
	encoded, err := json.Marshal(settings, harness.JSONOptions)
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	defer func() { _ = listener.Close() }() // The child has a duplicate.
	inherited, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer func() { _ = inherited.Close() }()

	p := &Process{cmd: exec.Command("/proc/self/exe", r.flag, string(encoded))}
	p.cmd.Args[0] = os.Args[0]
	p.cmd.ExtraFiles = []*os.File{inherited}
	p.cmd.Stderr = &p.stderr
	if p.Conn, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr)); err != nil {
		return nil, err
	}
	if _, err = p.cmd.StdinPipe(); err == nil { // cmd.Wait closes the pipe.
		err = p.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, p.Conn.Close())
	}
	return p, nil
}

// Kill sends SIGKILL to the child and waits for it to exit.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // The child may have exited already.
	_ = p.Close()            // The error only reports the signal.
}

// Close closes Conn and waits for the child to exit, killing it after exitTimeout. If
// the child failed, the error includes its standard error output.
func (p *Process) Close() error {
	_ = p.Conn.Close() // The caller may have closed Conn already.
	killTimer := time.AfterFunc(exitTimeout, func() { _ = p.cmd.Process.Kill() })
	defer killTimer.Stop()
	err := p.cmd.Wait()
	if err == nil {
		return nil
	}
	if output := bytes.TrimSpace(p.stderr.Bytes()); len(output) > 0 {
		err = fmt.Errorf("%w: %s", err, output)
	}
	return fmt.Errorf("second process: %w", err)
}
