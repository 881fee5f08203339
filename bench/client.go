package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/bench/internal/harness/child"
)

// A device may need tens of milliseconds to switch to its fastest path for a buffer.
const (
	firstWarmUp = 100 * time.Millisecond
	laterWarmUp = 20 * time.Millisecond
)

// Run runs a test and calls report with the result of each message size. server is the
// TCP address of a [Serve]. If server is empty, Run starts a second process on this
// host, which requires the program to call [ServeIfChild].
//
// When ctx is done, Run reports what it has measured and returns ctx.Err().
func Run(ctx context.Context, server string, params Params, opts Options, report func(Result)) error {
	childOpts := opts
	if server == "" {
		var err error
		if childOpts.Device, err = harness.DeriveChildDevice(opts.Device); err != nil {
			return err
		}
		if params.CM { // The connection manager's server needs the standard RoCEv2 UDP port.
			opts.Device, childOpts.Device = childOpts.Device, opts.Device
		}
	}
	return opts.runAs(clientSide, func() error {
		e, err := openEndpoint(opts.open, params, opts.Adapter)
		if err != nil {
			return err
		}
		e.skipWarmUp, e.recordIntervals = opts.Capture != nil, opts.Intervals
		if server == "" {
			err = runWithChild(ctx, e, childOpts, report)
		} else {
			err = runWithServer(ctx, e, server, report)
		}
		return errors.Join(err, e.driver.close())
	})
}

func runWithServer(ctx context.Context, e *endpoint, server string, report func(Result)) error {
	conn, err := protocol.Dial(ctx, server)
	if err != nil {
		return fmt.Errorf("connect to the server (is \"dpeng bench --listen\" running there?): %w", err)
	}
	return runClientSession(ctx, e, conn, report)
}

func runWithChild(ctx context.Context, e *endpoint, opts Options, report func(Result)) error {
	var process *child.Process
	// The child inherits the server's CPU affinity, so it starts with the right GOMAXPROCS.
	err := opts.runPinned(serverSide, func() (err error) {
		process, err = childServer.Start(opts)
		return err
	})
	if process == nil {
		return err
	}
	if err == nil {
		err = runClientSession(ctx, e, protocol.Open(process.Conn), report)
	}
	return errors.Join(err, process.Close())
}

// A client is the session that chooses and starts the phases.
type client struct {
	*session
	phaseCount uint8
}

// runClientSession measures every message size, and closes conn.
func runClientSession(ctx context.Context, e *endpoint, conn *controlConn, report func(Result)) error {
	c := &client{session: newSession(e, conn)}
	defer c.ticker.Stop()
	err := c.measureAllSizes(ctx, report)
	if err == nil {
		c.control.Send(message{Kind: kindBye})
	}
	c.control.CloseWithError(err)
	if err != nil {
		return err
	}
	return ctx.Err()
}

// connect exchanges addresses with the server, and connects the QPs.
func (c *client) connect(ctx context.Context) error {
	if err := c.initLocalAddress(c.control.LocalIP()); err != nil {
		return err
	}
	c.control.Send(message{Kind: kindHello, Params: c.plan.Params, Address: c.address})
	welcome, err := receiveReply(ctx, c.control, kindWelcome)
	if err == nil {
		err = c.setPeerAddress(welcome.Address)
	}
	if err != nil {
		return err
	}
	var states []qpState
	if c.plan.CM {
		states, err = c.dialConnections(ctx, c.control.LocalIP().Zone())
	} else {
		states, err = c.connectQPs()
	}
	if err == nil {
		c.startWorker(states, c.plan.role(true))
	}
	return err
}

func (c *client) measureAllSizes(ctx context.Context, report func(Result)) error {
	if err := c.connect(ctx); err != nil {
		return err
	}
	warmUp := firstWarmUp
	for _, size := range c.plan.sizes {
		if d := c.plan.Duration; d > 0 && d < warmUp/4 {
			warmUp = 4 * d
		}
		if !c.skipWarmUp {
			if _, err := c.measure(ctx, phase{Size: size, Duration: warmUp}); err != nil {
				return err
			}
		}
		warmUp = laterWarmUp
		m, err := c.measureWithIntervals(ctx, phase{Size: size, Iterations: c.plan.Iterations, Duration: c.plan.Duration, Rate: c.plan.Rate})
		switch {
		case err != nil:
			return err
		case m.delivered <= 0 && ctx.Err() != nil:
			return nil
		case m.delivered <= 0:
			return fmt.Errorf("none of %d messages of %d bytes arrived: %s", m.sent, size, c.connectivityHint())
		}
		result, err := m.result(c.address, c.peer, size)
		if err != nil {
			return err
		}
		report(result)
	}
	return nil
}

// measureWithIntervals is measure, but also records intervals if recordIntervals is set.
func (c *client) measureWithIntervals(ctx context.Context, total phase) (*measurement, error) {
	if !c.recordIntervals {
		return c.measure(ctx, total)
	}
	c.timeline = newTimeline(total.Duration)
	defer func() { c.timeline = nil }()
	m, err := c.measure(ctx, total)
	if err != nil {
		return nil, err
	}
	m.intervals = c.timeline.intervals
	for _, in := range m.intervals {
		in.Samples.MergeInto(m.samples)
	}
	return m, nil
}

// measure runs total as one phase, or as several if maxPhaseMessages limits their length.
func (c *client) measure(ctx context.Context, total phase) (*measurement, error) {
	m := &measurement{plan: c.plan, samples: hlog.NewHistogram()}
	limit := c.plan.maxPhaseMessages()
	for start, done := clock(), int64(0); ctx.Err() == nil; {
		ph := total
		if limit > 0 {
			ph.Iterations = limit
			if total.Iterations > 0 {
				ph.Iterations = min(limit, total.Iterations-done)
			}
		}
		local, peer, err := c.runPhase(ctx, ph)
		if err != nil {
			return nil, err
		}
		m.add(local, *peer)
		done += ph.Iterations
		if done == total.Iterations || total.Duration > 0 && clock()-start >= total.Duration {
			break
		}
	}
	return m, nil
}

// runPhase runs one phase. If ctx is done, both sides stop posting, wait for their
// outstanding requests and exchange reports as usual.
func (c *client) runPhase(ctx context.Context, ph phase) (local phaseReport, peer *phaseReport, err error) {
	cond := waitCondition{interrupt: ctx.Done()}
	ctx = context.WithoutCancel(ctx)
	c.phaseCount++
	ph.Number = c.phaseCount

	c.driver.execute(func() { c.worker.preparePhase(ph) })
	c.control.Send(message{Kind: kindStart, Phase: ph})
	if _, err := receiveReply(ctx, c.control, kindReady); err != nil {
		return local, nil, err
	}

	before := c.readMallocCount()
	c.driver.execute(c.startPhase)
	if err := c.waitUntil(ctx, &cond, func() bool { return cond.finished }); err != nil {
		return local, nil, err
	}
	allocs := c.readMallocCount() - before

	c.driver.execute(func() { local.counts = c.worker.counts })
	c.control.Send(message{Kind: kindDone, Report: local})
	if err := c.waitUntil(ctx, &cond, func() bool { return cond.peer != nil }); err != nil {
		return local, nil, err
	}
	local, err = c.collectReport(ph, cond.peer)
	local.Allocs = allocs
	return local, cond.peer, err
}
