package engine_test

import (
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// waitForStats waits until isReady accepts e's statistics, and returns them without the latencies.
func waitForStats(t *testing.T, e *engine.Engine, isReady func(*engine.Stats) bool) (s engine.Stats) {
	t.Helper()
	assert.WaitUntil(t, "the statistics", func() bool {
		s = e.Stats()
		return isReady(&s)
	})
	s.Latency = hw.Latencies{}
	return s
}

func TestStatsCountEachRequestOnce(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	a.SubscribeRecorder()
	b.SubscribeRecorder()
	expectedA, expectedB := a.Engine.Stats().WorkStats, b.Engine.Stats().WorkStats // The connection manager has receives posted.

	b.PostRecvs(1, 2, 3, 4, 5)
	wrs := append(a.MakeSendWRs(hw.OpSend, hw.Remote{}, 1, 2, 3), a.MakeSendWRs(hw.OpRead, b.MR.Remote(), 4, 5)...)
	wrs[0].Flags, wrs[1].Flags = hw.Unsignaled, hw.Inline
	wrs[3].SGL = append(wrs[3].SGL, a.MR.SGE(100, 92))
	wrs[4].Flags = hw.Inline // An inline read is rejected.
	n, _ := a.QP.PostSend(wrs)
	assert.Equal(t, "accepted", n, 4)

	expectedA.Posted, expectedA.PostedBytes = 4, 3*8+100
	expectedB.Received, expectedB.ReceivedBytes, expectedB.Receiving = 3, 3*8, expectedB.Receiving+2
	assert.Equal(t, "sender", waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.Sending == 0 }).WorkStats, expectedA)
	assert.Equal(t, "receiver", waitForStats(t, b.Engine, func(s *engine.Stats) bool { return s.Received == 3 }).WorkStats, expectedB)

	assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, hw.Remote{RKey: ^b.MR.Remote().RKey}, 6, 7)))(t)
	expectedA.Posted, expectedA.PostedBytes = 6, expectedA.PostedBytes+16
	expectedA.Failed[hw.RemoteAccessError], expectedA.Failed[hw.Flushed] = 1, 1
	before := waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.Sending == 0 })
	assert.Equal(t, "after a failure", before.WorkStats, expectedA)

	assert.OK(t, a.QP.Close())
	assert.Equal(t, "without the QP", waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.QPs == before.QPs-1 }).WorkStats, expectedA)
	assert.OK(t, a.CQ.Close())
	assert.Equal(t, "without the CQ", waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.CQs == before.CQs-1 }).WorkStats, expectedA)
}

func TestStatsExcludeRequestsRejectedByFullCQ(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	a := enginetest.NewQPFixture(t, e, engine.QPConfig{SendCQ: assert.Must(e.NewCQ(3))(t)})
	b := a.ConnectPeer(e, engine.QPConfig{})
	_, err := a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), 1, 2, 3, 4, 5))
	assert.Error(t, err, hw.ErrQueueFull, "CQ")
	s := e.Stats()
	assert.Equal(t, "posted, bytes and outstanding", []uint64{s.Posted, s.PostedBytes, uint64(s.Sending)}, []uint64{3, 24, 3})
}

func TestStatsSampleLatencyOfOnePostIn64(t *testing.T) {
	const handlerTime = 100 * time.Microsecond
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	a.Subscribe(enginetest.RunToCompletion, func(*hw.Completion) { time.Sleep(handlerTime) })
	start := time.Now()
	for id := range uint64(3 * 64) {
		assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), id)))(t)
		waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.Sending == 0 })
	}
	waitForStats(t, a.Engine, func(s *engine.Stats) bool { return s.Busy >= 3*64*handlerTime && s.Sleeps > 0 && s.PollersAwake == 0 })

	latency, samples := a.Engine.Stats().Latency, uint64(0)
	for _, n := range latency.Counts {
		samples += n
	}
	assert.Equal(t, "samples", samples, 3)
	assert.Equal(t, "their sum is within the test's time", latency.Seconds > 0 && latency.Seconds < time.Since(start).Seconds(), true)
}
