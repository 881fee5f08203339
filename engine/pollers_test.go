package engine_test

import (
	"cmp"
	"encoding/binary"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// A pingPong is two sides whose handlers each reply to a receive with a send.
type pingPong struct {
	postFirst      func() error
	remainingCount int    // round trips; written by start and then by side a's handler
	onRoundTrip    func() // called after each round trip
	result         chan error
}

func newPingPong(tb testing.TB, a, b *enginetest.QPFixture) *pingPong {
	tb.Helper()
	r := &pingPong{onRoundTrip: func() {}, result: make(chan error, 8)}
	for _, s := range []*enginetest.QPFixture{b, a} {
		sends, recvs := s.MakeSendWRs(hw.OpSend, hw.Remote{}, 0), s.MakeRecvWRs(0)
		postNext := func() error { return cmp.Or(assert.Err(s.QP.PostRecv(recvs)), assert.Err(s.QP.PostSend(sends))) }
		r.postFirst = postNext
		s.PostRecvs(0)
		assert.OK(tb, s.CQ.Subscribe(enginetest.RunToCompletion.Spawn(tb, s.Engine, newCompletionHandler(func(c *hw.Completion) {
			if c.Op != hw.OpRecv || c.Status == hw.Flushed {
				return
			}
			if s == a {
				r.onRoundTrip()
				if r.remainingCount--; r.remainingCount == 0 {
					r.result <- c.Err()
					return
				}
			}
			if err := cmp.Or(c.Err(), postNext()); err != nil {
				r.result <- err
			}
		}))))
	}
	return r
}

func (r *pingPong) start(tb testing.TB, roundTripCount int) {
	r.remainingCount = roundTripCount
	assert.OK(tb, r.postFirst())
}

// run completes roundTripCount round trips without allocating.
func (r *pingPong) run(tb testing.TB, roundTripCount int) {
	r.start(tb, roundTripCount)
	assert.WaitUntil(tb, "the ping-pong", func() bool { return len(r.result) > 0 })
	assert.OK(tb, <-r.result)
}

func waitUntilIdle(tb testing.TB, a, b *enginetest.QPFixture) {
	assert.WaitUntil(tb, "the pollers to sleep", func() bool { return a.Engine.IsIdle() && b.Engine.IsIdle() })
}

// forEachPollerConfig runs test with one and three pollers, with and without busy-polling.
func forEachPollerConfig(t *testing.T, test func(*testing.T, engine.Config)) {
	t.Helper()
	for name, cfg := range map[string]engine.Config{
		"one spinning":   {},
		"one sleeping":   {Spin: -1},
		"three spinning": {Pollers: 3},
		"three sleeping": {Pollers: 3, Spin: -1},
	} {
		t.Run(name, func(t *testing.T) { test(t, cfg) })
	}
}

func TestPollersServeManyCQs(t *testing.T) {
	forEachPollerConfig(t, func(t *testing.T, cfg engine.Config) {
		a, b := enginetest.NewConnectedPair(t, cfg)
		pingPongs := make([]*pingPong, 8)
		for i := range pingPongs {
			local := enginetest.NewQPFixture(t, a.Engine, engine.QPConfig{})
			pingPongs[i] = newPingPong(t, local, local.ConnectPeer(b.Engine, engine.QPConfig{}))
			pingPongs[i].start(t, 100)
		}
		for _, r := range pingPongs {
			assert.OK(t, assert.Receive(t, "a ping-pong", r.result))
		}
	})
}

// Even rounds start with the pollers asleep. Odd rounds race with their going to sleep.
func TestSleepingLosesNoEvent(t *testing.T) {
	forEachPollerConfig(t, func(t *testing.T, cfg engine.Config) {
		a, b := enginetest.NewConnectedPair(t, cfg)
		r := newPingPong(t, a, b)
		for round := range 300 {
			if round%2 == 0 {
				waitUntilIdle(t, a, b)
			}
			r.run(t, 1)
		}
	})
}

func TestSleepingEngineServesOneSidedOperations(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	sent := a.SubscribeRecorder()
	counter := assert.Must(b.Engine.Register(make([]byte, 8), hw.FullAccess))(t) // Not shared memory, so b's poller must execute the atomic.
	wrs := a.MakeSendWRs(hw.OpFetchAdd, counter.Remote(), 0)
	wrs[0].Operand = 1
	for round := range uint64(50) {
		waitUntilIdle(t, a, b)
		assert.Must(a.QP.PostSend(wrs))(t)
		sent.ExpectCompletions(hw.Success, 0)
		assert.Equal(t, "the old value", binary.NativeEndian.Uint64(a.MR.Bytes()), round)
	}
}

func TestBlockedHandlersDoNotStallOtherCQs(t *testing.T) {
	enginetest.ForEachActorKind(t, func(t *testing.T, kind enginetest.ActorKind) {
		forEachPollerConfig(t, func(t *testing.T, cfg engine.Config) {
			a, b := enginetest.NewConnectedPair(t, cfg)
			block, release := enginetest.NewBlockingHook(t)
			var blocked []*enginetest.Recorder
			for range 4 { // More than there are pollers.
				local := enginetest.NewQPFixture(t, a.Engine, engine.QPConfig{})
				remote := local.ConnectPeer(b.Engine, engine.QPConfig{})
				in, sent := remote.Subscribe(kind, block), local.SubscribeRecorder()
				remote.PostRecvs(1, 2)
				local.PostSends(1)
				in.ExpectCompletions(hw.Success, 1)

				// The blocked handler's own QP still accepts sends and one-sided operations.
				local.PostSends(2)
				owned := assert.Must(b.Engine.Register([]byte("one-side"), hw.RemoteRead))(t)
				assert.Must(local.QP.PostSend([]hw.SendWR{{ID: 3, Op: hw.OpRead, SGL: []hw.SGE{local.MR.SGE(8, 8)}, Remote: owned.Remote()}}))(t)
				sent.ExpectCompletions(hw.Success, 1, 2, 3)
				assert.Equal(t, "read", string(local.MR.Bytes()[8:16]), "one-side")
				blocked = append(blocked, in)
			}
			newPingPong(t, a, b).run(t, 10)

			waitUntilIdle(t, a, b) // No poller busy-polls the blocked CQs.
			release()
			for _, in := range blocked {
				in.ExpectCompletions(hw.Success, 2)
			}
		})
	})
}

func TestNoAllocationPerOperation(t *testing.T) {
	for name, spin := range map[string]time.Duration{"spinning": time.Hour, "sleeping": -1} {
		t.Run(name, func(t *testing.T) {
			a, b := enginetest.NewConnectedPair(t, engine.Config{Spin: spin})
			r := newPingPong(t, a, b)
			r.run(t, 100)
			allocs := testing.AllocsPerRun(20, func() {
				for range 5 {
					if spin < 0 {
						waitUntilIdle(t, a, b)
					}
					r.run(t, 2)
				}
			})
			assert.Equal(t, "allocations per 10 round trips", allocs, 0)
		})
	}
}
