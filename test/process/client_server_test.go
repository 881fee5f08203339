package process

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"runtime"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// These calls make a [Node] a client or a server, at any API level.

// OpenEngine opens an engine without a QP.
func (n *Node) OpenEngine(device string, _ *None) (err error) {
	n.engine, err = engine.Open(engine.Config{Device: device, Logger: n.logged.Logger()})
	return err
}

// Serve accepts connections, and runs rounds on each until it ends.
func (n *Node) Serve(t ConnSettings, _ *None) error {
	accept, err := levels[t.Level](n.engine, t, true)
	if err != nil {
		return err
	}
	n.loops.Go(func() {
		for {
			switch c, err := accept(n.ctx); {
			case n.ctx.Err() != nil:
				return
			case err != nil:
				n.recordError(t, err)
			default:
				go func() { n.recordError(t, n.runRoundsAndClose(t, c, math.MaxInt)) }()
			}
		}
	})
	return nil
}

// RunClient dials, runs a few rounds and closes.
func (n *Node) RunClient(t ConnSettings, _ *None) error { return n.runClient(t, 3) }

// StartClientLoop reconnects continually, so that a handshake is often in progress.
func (n *Node) StartClientLoop(t ConnSettings, _ *None) error {
	n.loops.Go(func() {
		for i := 0; n.ctx.Err() == nil; i++ {
			if err := n.runClient(t, 1<<(i%10)); err != nil {
				n.recordError(t, err)
				time.Sleep(5 * time.Millisecond)
			}
		}
	})
	return nil
}

// StopClientLoop stops the loops of StartClientLoop, and waits for them.
func (n *Node) StopClientLoop(_ None, _ *None) error {
	n.cancel()
	n.loops.Wait()
	return nil
}

func (n *Node) runClient(t ConnSettings, rounds int) error {
	dial, _ := levels[t.Level](n.engine, t, false) // Only a server's call can fail.
	c, err := dial(n.ctx)
	if err != nil {
		return err
	}
	return n.runRoundsAndClose(t, c, rounds)
}

func (n *Node) runRoundsAndClose(t ConnSettings, c testConn, rounds int) (err error) {
	for i := 0; i < rounds && err == nil; i++ {
		if err = c.runRound(getBlock(i)); err == nil {
			n.mu.Lock()
			n.report.Rounds[t.Level]++
			n.mu.Unlock()
		}
	}
	return errors.Join(err, c.Close())
}

// recordError records the first error that a killed or stopped peer cannot explain.
func (n *Node) recordError(t ConnSettings, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if errors.Is(err, errViolation) || errors.Is(err, hw.ErrInvalid) {
		n.report.Violation = cmp.Or(n.report.Violation, t.Level+": "+err.Error())
	}
}

// A Report summarizes a node's connections.
type Report struct {
	Rounds     map[string]int // by level
	Violation  string         // see recordError
	Goroutines int
}

func (n *Node) GetReport(_ None, r *Report) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	*r = Report{maps.Clone(n.report.Rounds), n.report.Violation, runtime.NumGoroutine()}
	return nil
}
