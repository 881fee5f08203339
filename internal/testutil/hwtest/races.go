package hwtest

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/dpeng/dpeng/hw"
)

func testRaces(s suite) {
	for name, stop := range flushCalls {
		s.testColdAndWarm("posts and "+name, func(f *fixture) {
			for round := range 8 {
				testStopRace(f.connect(hw.RC).allocateRegions(defaultLayout, 0), stop, 1+40*round)
			}
		})
	}
	for round := range 4 {
		s.testColdAndWarm(fmt.Sprint("Device.Close/", round), func(f *fixture) { testDeviceCloseRace(f, 1+30*round) })
	}
}

// A requestTracker counts the requests that several goroutines post to one queue.
type requestTracker struct {
	cq        hw.CQ
	accepted  [3]uint64 // by poster index; each poster writes only its own element
	completed [3]uint64
	total     int
	flushing  bool
}

// newPostTask returns a task that posts pairs of requests until the QP is stopped. An ID holds
// posterIndex in its high 32 bits and a sequence number in the low 32 bits.
func (l *requestTracker) newPostTask(posterIndex int, stopped *atomic.Bool, post func(id uint64) (int, error)) func() error {
	return repeatUntilError(io.EOF, func() error {
		last := stopped.Load()
		n, err := post(uint64(posterIndex)<<32 | l.accepted[posterIndex])
		l.accepted[posterIndex] += uint64(n)
		switch {
		case last, errors.Is(err, hw.ErrClosed), errors.Is(err, hw.ErrState):
			return io.EOF
		case errors.Is(err, hw.ErrQueueFull):
			return nil
		default:
			return err
		}
	})
}

// poll checks that each poster's requests complete in order, and that none succeeds after a
// flush.
func (l *requestTracker) poll(f *fixture) {
	var actual [16]hw.Completion
	n, err := l.cq.Poll(actual[:])
	must(f, err)
	for _, c := range actual[:n] {
		posterIndex := c.ID >> 32
		expectEqual(f, "request", c.ID, posterIndex<<32|l.completed[posterIndex])
		l.completed[posterIndex]++
		if l.flushing = l.flushing || c.Status != hw.Success; l.flushing {
			expectEqual(f, "status", c.Status, hw.Flushed)
		}
	}
	l.total += n
}

// testStopRace calls stop, once the given number of sends have completed, while goroutines
// post to the QP.
func testStopRace(c *conn, stop func(*endpoint) error, completionCount int) {
	var stopped atomic.Bool
	defer stopped.Store(true)
	sends, recvs := &requestTracker{cq: c.a.cfg.SendCQ}, &requestTracker{cq: c.a.cfg.RecvCQ}
	wrs := c.newBatch(newTransfer(hw.OpWrite, 0, 8), newTransfer(hw.OpWrite, 8, 10_000), newTransfer(hw.OpRead, 20_000, 10_000)).sends
	var tasks []func() error
	for posterIndex, wr := range wrs {
		tasks = append(tasks,
			sends.newPostTask(posterIndex, &stopped, func(id uint64) (int, error) {
				pair := []hw.SendWR{wr, wr}
				pair[0].ID, pair[1].ID = id, id+1
				return c.a.qp.PostSend(pair)
			}),
			recvs.newPostTask(posterIndex, &stopped, func(id uint64) (int, error) {
				return c.a.qp.PostRecv([]hw.RecvWR{{ID: id}, {ID: id + 1}})
			}))
	}
	pollUntil := func(what string, done func() bool) {
		c.waitUntil(what, func() bool {
			sends.poll(c.fixture)
			recvs.poll(c.fixture)
			return done()
		})
	}
	waitPosters := c.spawnTasks(tasks...)
	pollUntil("traffic", func() bool { return sends.total >= completionCount })
	waitStop := c.spawnTasks(func() error {
		defer stopped.Store(true)
		return stop(c.a)
	})
	pollUntil("the QP to stop", stopped.Load)
	waitStop()
	waitPosters()
	pollUntil("every accepted request to complete", func() bool { return sends.completed == sends.accepted && recvs.completed == recvs.accepted })
	c.waitForIdle()
	c.a.expectSends()
	c.a.expectRecvs()
}

// testDeviceCloseRace calls Device.Close from two goroutines, once the given number of sends
// have completed, while other goroutines use the device. Their only error must be ErrClosed.
func testDeviceCloseRace(f *fixture, completionCount int) {
	c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
	wrs := c.newBatch(newTransfer(hw.OpWrite, 0, 8), newTransfer(hw.OpRead, 8, 30_000)).sends
	var completions atomic.Int64
	ignoreQueueFull := func(_ int, err error) error {
		if errors.Is(err, hw.ErrQueueFull) {
			return nil
		}
		return err
	}
	closeIfCreated := func(o io.Closer, err error) error {
		if err != nil {
			return err
		}
		return o.Close()
	}
	var tasks []func() error
	for _, step := range []func() error{
		func() error { return ignoreQueueFull(c.a.qp.PostSend(wrs)) },
		func() error { return ignoreQueueFull(c.a.qp.PostRecv([]hw.RecvWR{{}})) },
		func() error {
			n, err := c.a.cfg.SendCQ.Poll(make([]hw.Completion, 8))
			completions.Add(int64(n))
			return err
		},
		func() error { return c.a.cfg.SendCQ.Arm(false) },
		func() error { return closeIfCreated(c.a.pd.Alloc(1, hw.FullAccess)) },
		func() error { return closeIfCreated(c.a.pd.NewQP(c.a.cfg)) },
	} {
		tasks = append(tasks, repeatUntilError(hw.ErrClosed, step))
	}
	wait := f.spawnTasks(tasks...)
	f.waitUntil("traffic", func() bool { return completions.Load() >= int64(completionCount) })
	f.spawnTasks(f.nodeA.dev.Close, f.nodeA.dev.Close)()
	wait()
}
