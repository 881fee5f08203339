package engine_test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

const largeQPCount = 10_000

var runLimitTest = flag.Bool("counts", false, "run TestCountsAreLimited")

// addIdleQPs connects n QPs on a's engine to n on b's. Each engine has one subscribed
// CQ for all of them or, with ownCQs, one per QP. succeeded counts their successful completions.
func addIdleQPs(tb testing.TB, a, b *enginetest.QPFixture, n int, ownCQs bool) (local, remote []*qp.QP, succeeded *atomic.Int64) {
	tb.Helper()
	succeeded = new(atomic.Int64)
	add := func(e *engine.Engine) []*qp.QP {
		var shared *cq.CQ
		pid := enginetest.RunToCompletion.Spawn(tb, e, newCompletionHandler(func(c *hw.Completion) {
			if c.Status == hw.Success {
				succeeded.Inc()
			}
		}))
		qps := make([]*qp.QP, n)
		for i := range qps {
			if shared == nil || ownCQs {
				shared = assert.Must(e.NewCQ(256))(tb)
				assert.OK(tb, shared.Subscribe(pid))
			}
			qps[i] = assert.Must(e.NewQP(engine.QPConfig{SendCQ: shared}))(tb)
		}
		return qps
	}
	local, remote = add(a.Engine), add(b.Engine)
	for i := range n {
		enginetest.Connect(tb, local[i], remote[i])
	}
	return local, remote, succeeded
}

// A footprint is the resource usage of the process.
type footprint struct{ resident, descriptors, mappings int }

func measureFootprint(tb testing.TB) footprint {
	tb.Helper()
	debug.FreeOSMemory()
	var size, pages int
	assert.Must(fmt.Sscan(string(assert.Must(os.ReadFile("/proc/self/statm"))(tb)), &size, &pages))(tb)
	return footprint{
		resident:    pages * os.Getpagesize(),
		descriptors: len(assert.Must(os.ReadDir("/proc/self/fd"))(tb)),
		mappings:    bytes.Count(assert.Must(os.ReadFile("/proc/self/maps"))(tb), []byte("\n")),
	}
}

// The footprint includes both sides of every connection, after each has carried a message,
// and the race detector's shadow memory if that is enabled.
func TestTenThousandQPs(t *testing.T) {
	hwtest.CheckLeaks(t)
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	newPingPong(t, a, b).run(t, 1)
	before := measureFootprint(t)

	local, remote, succeeded := addIdleQPs(t, a, b, largeQPCount, false)
	sends, recvs := a.MakeSendWRs(hw.OpSend, hw.Remote{}, 0), b.MakeRecvWRs(0)
	for i := range largeQPCount {
		assert.WaitUntil(t, "a free receive slot", func() bool { return assert.Err(remote[i].PostRecv(recvs)) == nil })
		assert.WaitUntil(t, "a free send slot", func() bool { return assert.Err(local[i].PostSend(sends)) == nil })
	}
	assert.WaitUntil(t, "every send and receive to succeed", func() bool { return succeeded.Load() == 2*largeQPCount })
	waitUntilIdle(t, a, b)

	after := measureFootprint(t)
	growth := footprint{after.resident - before.resident, after.descriptors - before.descriptors, after.mappings - before.mappings}
	t.Logf("2 × %d QPs use %d MiB, %d descriptors and %d mappings", largeQPCount, growth.resident>>20, growth.descriptors, growth.mappings)
	if growth.resident > 1<<30 || growth.descriptors > 0 || growth.mappings > largeQPCount/100 {
		t.Error("expected at most 1 GiB, no descriptor, and only the few mappings of a growing heap")
	}
}

func TestCountsAreLimited(t *testing.T) {
	if !*runLimitTest {
		t.Skip("this test needs 1 GiB, and runs with -counts")
	}
	device := assert.Must(engine.OpenDevice(engine.Config{Device: enginetest.NewShmDeviceName()}))(t)
	defer func() { assert.OK(t, device.Close()) }()
	pd, completions, limits, memory := assert.Must(device.NewPD())(t), assert.Must(device.NewCQ(1))(t), device.Info().Limits, make([]byte, 1)
	for _, c := range []struct {
		kind     string
		capacity int
		create   func() (io.Closer, error)
	}{
		{"regions", limits.MRs, func() (io.Closer, error) { return pd.Register(memory, 0) }},
		{"CQs", limits.CQs - 1, func() (io.Closer, error) { return device.NewCQ(1) }},
		{"QPs", limits.QPs, func() (io.Closer, error) {
			return pd.NewQP(hw.QPConfig{SendCQ: completions, SendDepth: 1, RecvDepth: 1})
		}},
	} {
		var last io.Closer
		for range c.capacity {
			last = assert.Must(c.create())(t)
		}
		assert.Error(t, assert.Err(c.create()), hw.ErrLimit, c.kind)
		assert.OK(t, last.Close())
		assert.Must(c.create())(t)
	}
}

// BenchmarkBusyQP times a round trip between two engines, with idle QPs on both.
func BenchmarkBusyQP(b *testing.B) {
	for _, idle := range []struct {
		name   string
		qps    int
		ownCQs bool
	}{{"alone", 0, false}, {"among idle QPs", largeQPCount, false}, {"among idle QPs and CQs", largeQPCount, true}} {
		local, remote := enginetest.NewConnectedPair(b, engine.Config{})
		addIdleQPs(b, local, remote, idle.qps, idle.ownCQs)
		r := newPingPong(b, local, remote)
		waitUntilIdle(b, local, remote)
		b.Run(idle.name, func(b *testing.B) {
			b.ReportAllocs()
			r.start(b, b.N)
			assert.OK(b, <-r.result)
		})
	}
}

// BenchmarkIdle reports the share of a core that two connected, idle engines use.
func BenchmarkIdle(b *testing.B) {
	cpuTime := func() time.Duration {
		var now unix.Timespec
		assert.OK(b, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now))
		return time.Duration(now.Nano())
	}
	local, remote := enginetest.NewConnectedPair(b, engine.Config{})
	addIdleQPs(b, local, remote, 100, true)
	newPingPong(b, local, remote).run(b, 100)
	waitUntilIdle(b, local, remote)
	debug.FreeOSMemory() // Exclude the cost of freeing the memory of earlier benchmarks.

	start := cpuTime()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(100*float64(cpuTime()-start)/float64(b.Elapsed()), "%core")
}
