package engine_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"sync"
	"testing"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

var regionCount = flag.Int("regions", 500, "regions from Alloc in TestManyRegions, which registers 20 times as many more")

func newSide(t *testing.T, device string, typ hw.QPType) *enginetest.QPFixture {
	t.Helper()
	return enginetest.NewQPFixture(t, enginetest.Open(t, engine.Config{Device: device}), engine.QPConfig{Type: typ})
}

func TestManyRegions(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		a, b := newSide(t, client, hw.RC), newSide(t, server, hw.RC)
		enginetest.Connect(t, a.QP, b.QP)
		mrs := make([]hw.MR, 21**regionCount)
		for i := range mrs {
			if i < *regionCount {
				mrs[i] = assert.Must(b.Engine.Alloc(8, hw.FullAccess))(t)
			} else {
				mrs[i] = assert.Must(b.Engine.Register(make([]byte, 8), hw.FullAccess))(t)
			}
		}
		sent := a.SubscribeRecorder()
		for i, mr := range mrs { // The second add finds a shared region mapped.
			add := a.MakeSendWRs(hw.OpFetchAdd, mr.Remote(), 0, 1)
			add[0].Operand, add[1].Operand = uint64(i), 1
			assert.Must(a.QP.PostSend(add))(t)
			if i%32 == 31 || i == len(mrs)-1 {
				for range i%32 + 1 {
					sent.ExpectCompletions(hw.Success, 0, 1)
				}
			}
		}
		for i, mr := range mrs {
			assert.OK(t, mr.Deregister())
			assert.Equal(t, "the sum", binary.NativeEndian.Uint64(mr.Bytes()), uint64(i)+1)
			assert.OK(t, mr.Close())
		}
	})
}

// startTraffic keeps from's send queue full of wr until stop is called or the test ends.
// It returns once successCount requests have succeeded.
func startTraffic(t *testing.T, from *enginetest.QPFixture, wr hw.SendWR, successCount int64) (stop func()) {
	t.Helper()
	var (
		accepted, completed, succeeded atomic.Int64
		stopped                        atomic.Bool
		posting                        sync.WaitGroup
	)
	assert.OK(t, from.CQ.Subscribe(enginetest.RunToCompletion.Spawn(t, from.Engine, newCompletionHandler(func(c *hw.Completion) {
		if completed.Inc(); c.Status == hw.Success {
			succeeded.Inc()
		}
	}))))
	posting.Go(func() {
		for !stopped.Load() {
			n, err := from.QP.PostSend([]hw.SendWR{wr})
			if accepted.Add(int64(n)); errors.Is(err, hw.ErrQueueFull) {
				runtime.Gosched()
			} else if err != nil {
				t.Error(err)
				return
			}
		}
	})
	stop = sync.OnceFunc(func() {
		stopped.Store(true)
		posting.Wait()
		assert.OK(t, from.QP.Flush())
		assert.WaitUntil(t, "every request to complete", func() bool { return completed.Load() == accepted.Load() })
	})
	t.Cleanup(stop)
	assert.WaitUntil(t, "traffic", func() bool { return succeeded.Load() >= successCount })
	return stop
}

const messageSize = 64 << 10

func newFilledMR(t *testing.T, e *engine.Engine, allocated bool, value byte) hw.MR {
	t.Helper()
	content := bytes.Repeat([]byte{value}, messageSize)
	if !allocated {
		return assert.Must(e.Register(content, hw.FullAccess))(t)
	}
	mr := assert.Must(e.Alloc(messageSize, hw.FullAccess))(t)
	copy(mr.Bytes(), content)
	return mr
}

// Once the target's QP, region or engine is closed, its memory is the application's.
func TestCloseRacingWithIncomingWrites(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		for round := range int64(10) {
			t.Run(fmt.Sprint(round), func(t *testing.T) {
				a, b := newSide(t, client, hw.RC), newSide(t, server, hw.RC)
				enginetest.Connect(t, a.QP, b.QP)
				closedObject := []string{"QP", "engine", "region", "QP", "keys"}[round%5]
				target := newFilledMR(t, b.Engine, round%5 >= 3, 0)
				memory := target.Bytes()
				stop := startTraffic(t, a, hw.SendWR{Op: hw.OpWrite, SGL: []hw.SGE{newFilledMR(t, a.Engine, true, 1).SGE(0, messageSize)}, Remote: target.Remote()}, 1+5*round)
				assert.OK(t, map[string]func() error{
					"QP": b.QP.Close, "region": target.Close, "keys": target.Deregister,
					"engine": func() error { return b.Engine.Close(assert.Context(t)) },
				}[closedObject]())
				clear(memory)
				if closedObject != "engine" { // Allow time for a late write to arrive.
					local := enginetest.NewQPFixture(t, a.Engine, engine.QPConfig{})
					newPingPong(t, local, local.ConnectPeer(b.Engine, engine.QPConfig{})).run(t, 20)
				}
				stop()
				enginetest.Close(t, a.Engine)
				assert.Equal(t, "bytes written after the "+closedObject+" closed", messageSize-bytes.Count(memory, []byte{0}), 0)
			})
		}
	})
}

// Closing a region from Alloc unmaps it, so a device that kept using it would fault.
func TestClosingARegionRacingWithItsPosts(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		for round := range int64(8) {
			t.Run(fmt.Sprint(round), func(t *testing.T) {
				a, b := newSide(t, client, hw.RC), newSide(t, server, hw.RC)
				enginetest.Connect(t, a.QP, b.QP)
				local, remote := newFilledMR(t, a.Engine, true, 1), newFilledMR(t, b.Engine, round%4 < 2, 1)
				op := []hw.Opcode{hw.OpWrite, hw.OpRead}[round%2]
				stop := startTraffic(t, a, hw.SendWR{Op: op, SGL: []hw.SGE{local.SGE(0, messageSize)}, Remote: remote.Remote()}, 1+5*round)
				assert.OK(t, local.Close())
				assert.WaitUntil(t, "the QP to fail", func() bool {
					state, _, _ := a.QP.Query()
					return state == hw.StateError
				})
				stop()
				assert.OK(t, remote.Deregister())
				assert.Equal(t, "bytes that are unchanged", bytes.Count(remote.Bytes(), []byte{1}), messageSize)
			})
		}
	})
}

// The third party knows the QP's number, its PSN and the key, and lacks only the address.
func TestPacketsFromWrongSourceAreDropped(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		third := enginetest.NewUDPDeviceName()
		if client == server {
			third = server
		}
		for _, typ := range []hw.QPType{hw.RC, hw.UC} {
			t.Run(typ.String(), func(t *testing.T) {
				peer, target, thirdParty := newSide(t, client, typ), newSide(t, server, typ), newSide(t, third, typ)
				enginetest.Connect(t, peer.QP, target.QP)
				spoofed := thirdParty.QP.Endpoint()
				spoofed.PSN = peer.QP.Endpoint().PSN
				assert.OK(t, thirdParty.QP.ConnectWith(hw.NewQPAttr(spoofed, target.QP.Endpoint())))
				copy(thirdParty.MR.Bytes(), "injected")
				assert.Must(thirdParty.QP.PostSend(thirdParty.MakeSendWRs(hw.OpWrite, target.MR.Remote(), 1)))(t)
				assert.WaitUntil(t, "the write to be dropped", func() bool {
					counters := assert.Must(target.Engine.Counters(1))(t)
					return counters.WrongSource+counters.NoQP > 0
				})

				received := target.SubscribeRecorder()
				target.PostRecvs(1)
				peer.PostSends(2)
				received.ExpectCompletions(hw.Success, 1)
				assert.Equal(t, "the target's memory", target.MR.Bytes()[:8], make([]byte, 8))
			})
		}
	})
}
