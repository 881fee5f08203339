package hwtest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
)

const (
	// waitTimeout bounds every wait. Only a failing test reaches it.
	waitTimeout = 20 * time.Second

	portNum = 1
)

// A fixture is a test with two devices.
type fixture struct {
	testing.TB
	nodeA, nodeB *node
	warm         bool

	optionalCaps hw.Caps
	quirks       quirk
	rand         *rand.Rand // has the same seed in every test
	lastID       uint64     // the last work request ID
	barrier      *conn      // see waitForIdle
}

func newFixture(tb testing.TB, target Target) *fixture {
	CheckLeaks(tb)
	f := &fixture{TB: tb, optionalCaps: optionalCaps[target.Name], quirks: quirks[target.Name], rand: rand.New(rand.NewPCG(1, 2))}
	a, b := target.Open(tb)
	nodeA, nodeB := startPoller(tb, a), startPoller(tb, b)
	f.nodeA, f.nodeB = f.newNode(nodeA), f.newNode(nodeB)
	if f.nodeA.info.Format == "mthca" || f.nodeB.info.Format == "mthca" {
		f.optionalCaps |= hw.CapInvalidate
	}
	return f
}

// requireCaps skips or fails the test unless both devices have caps.
func (f *fixture) requireCaps(caps hw.Caps) {
	switch missing := caps &^ (f.nodeA.info.Caps & f.nodeB.info.Caps); {
	case missing == 0:
	case f.optionalCaps.Has(missing):
		f.Skipf("the device lacks %v", missing)
	default:
		f.Fatalf("this kind of device must have %v", missing)
	}
}

// waitForIdle returns after both devices have processed all packets sent so far. A test calls
// it before asserting that something did not happen.
func (f *fixture) waitForIdle() {
	f.Helper()
	if f.barrier == nil {
		f.barrier = f.connect(hw.RC)
	}
	for range 2 { // The second round covers responses to packets that the first round overtook.
		f.barrier.run(transfer{op: hw.OpSend})
		f.barrier.reversed().run(transfer{op: hw.OpSend})
	}
}

// waitUntil fails the test unless done returns true within waitTimeout.
func (f *fixture) waitUntil(what string, done func() bool) {
	f.Helper()
	if !retryUntil(done) {
		f.Fatalf("timed out waiting for %s", what)
	}
}

// retryUntil reports whether done returned true within waitTimeout.
func retryUntil(done func() bool) bool {
	const spin = 200 * time.Microsecond
	for start := time.Now(); !done(); {
		switch waited := time.Since(start); {
		case waited > waitTimeout:
			return false
		case waited > spin:
			time.Sleep(spin) // An idle scheduler polls the descriptors that devices wait on.
		default:
			runtime.Gosched()
		}
	}
	return true
}

// spawnTasks runs each task on a goroutine. wait joins them, and fails the test if any task
// returned an error.
func (f *fixture) spawnTasks(tasks ...func() error) (wait func()) {
	var wg sync.WaitGroup
	errs := make([]error, len(tasks))
	for i, task := range tasks {
		wg.Go(func() { errs[i] = task() })
	}
	return func() {
		f.Helper()
		wg.Wait()
		must(f, errors.Join(errs...))
	}
}

// repeatUntilError returns a task that repeats step until it fails. The task succeeds only if
// the error is expected.
func repeatUntilError(expected error, step func() error) func() error {
	return func() error {
		for start := time.Now(); time.Since(start) < waitTimeout; runtime.Gosched() {
			if err := step(); errors.Is(err, expected) {
				return nil
			} else if err != nil {
				return fmt.Errorf("the error is %w, expected %w", err, expected)
			}
		}
		return fmt.Errorf("timed out waiting for the error %w", expected)
	}
}

// expectError fails the test unless errors.Is(err, expected).
func (f *fixture) expectError(what string, err, expected error) {
	f.Helper()
	if !errors.Is(err, expected) {
		f.Fatalf("%s: the error is %v, expected %v", what, err, expected)
	}
}

func expectEqual[T comparable](tb testing.TB, what string, actual, expected T) {
	tb.Helper()
	if actual != expected {
		tb.Fatalf("%s:\n  actual %+v\nexpected %+v", what, actual, expected)
	}
}

// errorOf returns only the error of a call's two results.
func errorOf[T any](_ T, err error) error { return err }

// A node is a protection domain on one of the devices.
type node struct {
	*fixture
	*poller
	pd   hw.PD
	info hw.DeviceInfo
	port hw.PortInfo
}

func (f *fixture) newNode(p *poller) *node {
	pd, err := p.dev.NewPD()
	must(f, err)
	port, err := p.dev.Port(portNum)
	must(f, err)
	return &node{fixture: f, poller: p, pd: pd, info: p.dev.Info(), port: port}
}

// otherPD returns a node with a new protection domain on the same device.
func (n *node) otherPD() *node { return n.newNode(n.poller) }

func (n *node) newCQ(depth int) hw.CQ {
	cq, err := n.dev.NewCQ(depth)
	must(n, err)
	return cq
}

func (n *node) newSRQ(cfg hw.SRQConfig) hw.SRQ {
	n.requireCaps(hw.CapSRQ)
	srq, err := n.pd.NewSRQ(cfg)
	must(n, err)
	return srq
}

func (n *node) newAH(path hw.Path) hw.AH {
	n.requireCaps(hw.CapUD)
	ah, err := n.pd.NewAH(portNum, path)
	must(n, err)
	return ah
}

// expectEvents checks that the device has reported exactly the expected events since the last
// check. Only the poller waits on the device, so a lost wake-up fails the test.
func (n *node) expectEvents(expected ...hw.Event) {
	n.Helper()
	n.waitUntil(fmt.Sprintf("events %v", expected), func() bool { return n.eventCount() >= len(expected) })
	if actual := n.drainEvents(); !slices.Equal(actual, expected) {
		n.Fatalf("the events are %v, expected %v", actual, expected)
	}
}
