package blocking_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"testing"
	"testing/iotest"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMoreCallersThanSendQueueDepth(t *testing.T) {
	const callerCount, iterationCount, size = 300, 5, 1024
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		var resultCounts [callerCount * iterationCount]atomic.Int32
		assert.OK(t, runConcurrently(callerCount, func(i int) error {
			out, in, remote := a.mr.SGE(2*i*size, size), a.mr.SGE((2*i+1)*size, size), b.mr.Remote().Add((i+1)*size)
			for range iterationCount {
				_, _ = rand.Read(out.Buf)
				original, err := a.FetchAdd(ctx, b.mr.Remote(), 1)
				err = errors.Join(err, a.Write(ctx, out, remote), a.Read(ctx, in, remote))
				if err != nil || !bytes.Equal(in.Buf, out.Buf) || resultCounts[original].Inc() > 1 {
					return errors.Join(err, fmt.Errorf("wrong bytes, or FetchAdd returned %d twice", original))
				}
			}
			return nil
		}))
		for _, expected := range []uint64{callerCount * iterationCount, 9, 9} {
			assert.Equal(t, "the word", assert.Must(a.CompareSwap(ctx, b.mr.Remote(), callerCount*iterationCount, 9))(t), expected)
		}
	})
}

// The peer blocks in its capture function, so posted requests stay in flight.
func TestOnlyPostedCallsTakeEffectAfterCancellation(t *testing.T) {
	const callerCount, opFetchAdd = 200, 0x14
	var (
		pause                  sync.RWMutex
		sentCount, postedCount atomic.Int32
	)
	ctx, a, b := connect(t,
		engine.Config{Device: enginetest.NewUDPDeviceName(), Capture: func(_ hw.LinkLayer, frame []byte) {
			if frame[14+20+8] == opFetchAdd {
				sentCount.Inc()
			}
		}},
		engine.Config{Device: enginetest.NewUDPDeviceName(), Capture: func(hw.LinkLayer, []byte) {
			pause.RLock()
			defer pause.RUnlock()
		}})
	pause.Lock()
	callCtx, cancel := context.WithCancel(ctx)
	result := runAsync(func() error {
		return runConcurrently(callerCount, func(int) error {
			_, err := a.FetchAdd(callCtx, b.mr.Remote(), 1)
			if err == nil || errors.Is(err, blocking.ErrOutcomeUnknown) {
				postedCount.Inc()
			}
			if errors.Is(err, context.Canceled) {
				return nil
			}
			return err
		})
	})
	assert.WaitUntil(t, "a request on the wire", func() bool { return sentCount.Load() > 0 })
	cancel()
	assert.OK(t, assert.Receive(t, "the calls", result))
	pause.Unlock()
	assert.Equal(t, "some were posted", postedCount.Load() > 0, true)
	assert.Equal(t, "additions", assert.Must(a.FetchAdd(ctx, b.mr.Remote(), 0))(t), uint64(postedCount.Load()))
}

func TestRemoteAccessErrorFailsEveryCall(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		assert.Error(t, assert.Err(a.FetchAdd(ctx, b.mr.Remote().Add(4), 1)), hw.ErrInvalid, "multiple of 8")
		assert.OK(t, a.Write(ctx, hw.SGE{}, b.mr.Remote()))
		waiting := runAsync(func() error { return assert.Err(a.Recv(ctx, nil)) })

		assert.Error(t, a.Read(ctx, a.mr.SGE(0, 8), b.mr.Remote().Add(regionSize)), hw.RemoteAccessError, "")
		assert.Error(t, assert.Receive(t, "Recv", waiting), hw.RemoteAccessError, "")
		assert.Error(t, a.Send(ctx, nil), hw.RemoteAccessError, "")
		assert.Receive(t, "the peer's disconnection", b.Done())
		assert.OK(t, errors.Join(a.Close(), b.Close()))
	})
}

func TestCloseUnderLoadFailsCallsWithErrClosed(t *testing.T) {
	for name, closeEndpoint := range map[string]func(*testing.T, endpoint){
		"connection": func(t *testing.T, a endpoint) { assert.OK(t, a.Close()) },
		"engine":     func(t *testing.T, a endpoint) { enginetest.Close(t, a.engine) },
	} {
		t.Run(name, func(t *testing.T) {
			forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
				memory, local, remote := a.Memory(ctx, blocking.RegionOf(b.mr)), a.mr.SGE(0, 4096), b.mr.Remote()
				calls := []func([]byte) error{
					func(p []byte) error { return a.Send(ctx, p) },
					func(p []byte) error { return assert.Err(a.Recv(ctx, p)) },
					func(p []byte) error { return assert.Err(memory.ReadAt(p, 0)) },
					func([]byte) error { return a.Write(ctx, local, remote) },
					func([]byte) error { return assert.Err(a.FetchAdd(ctx, remote, 1)) },
				}
				echo := runAsync(func() (err error) {
					for p := make([]byte, 1000); err == nil; {
						err = errors.Join(assert.Err(b.Recv(ctx, p)), b.Send(ctx, p))
					}
					return nil
				})
				var count atomic.Int32
				load := runAsync(func() error {
					return runConcurrently(3*len(calls), func(i int) (err error) {
						for p := make([]byte, 1000); err == nil; count.Inc() {
							err = calls[i%len(calls)](p)
						}
						if errors.Is(err, hw.ErrClosed) {
							return nil
						}
						return err
					})
				})
				assert.WaitUntil(t, "load", func() bool { return count.Load() > 200 })
				closeEndpoint(t, a)
				assert.OK(t, assert.Receive(t, "the calls", load))
				assert.OK(t, assert.Receive(t, "the peer", echo))
			})
		})
	}
}

func TestMemoryImplementsReaderAtAndWriterAt(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		data := make([]byte, regionSize-3)
		_, _ = rand.Read(data)
		memory := a.Memory(ctx, blocking.RegionOf(b.mr))
		assert.Equal(t, "written", assert.Must(memory.WriteAt(data, 3))(t), len(data))
		actual := make([]byte, regionSize)
		n, err := memory.ReadAt(actual, 3)
		assert.Error(t, err, io.EOF, "")
		assert.Equal(t, "the data matches", bytes.Equal(actual[:n], data) && bytes.Equal(b.mr.Bytes()[3:], data), true)

		short := a.Memory(ctx, blocking.Region{Remote: b.mr.Remote().Add(3), Len: 20})
		assert.OK(t, iotest.TestReader(io.NewSectionReader(short, 0, short.Size()), data[:20]))
		for _, off := range []int64{-1, 20, 21, math.MaxInt64} {
			assert.Error(t, assert.Err(short.WriteAt(data[:1], off)), hw.ErrInvalid, "offset")
		}
		assert.Error(t, assert.Err(short.ReadAt(actual, -1)), hw.ErrInvalid, "offset")
		assert.OK(t, a.Close())
	})
}

func FuzzRegion(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x10\x00key.\x00\x00\x00\x00\x00\x00\x00\x09"))
	f.Add(bytes.Repeat([]byte{0x7f}, blocking.RegionSize+1))
	f.Add(bytes.Repeat([]byte{0xff}, blocking.RegionSize))
	f.Fuzz(func(t *testing.T, data []byte) {
		var r blocking.Region
		if r.UnmarshalBinary(data) == nil {
			assert.Equal(t, "the region is valid", r.Len >= 0 && r.Addr+uint64(r.Len) >= r.Addr && r.Addr == binary.BigEndian.Uint64(data), true)
			assert.Equal(t, "re-encoded descriptor", assert.Must(r.MarshalBinary())(t), data)
		}
	})
}

func TestCallsDoNotAllocate(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		ctx, a, b := connect(t, engine.Config{Device: client}, engine.Config{Device: server})
		memory, local, remote, p := a.Memory(ctx, blocking.RegionOf(b.mr)), a.mr.SGE(0, 4096), b.mr.Remote(), make([]byte, 500)
		var err error
		runCalls := func() {
			err = errors.Join(err, a.Send(ctx, p), assert.Err(b.Recv(ctx, p)), a.Write(ctx, local, remote), a.Read(ctx, local, remote),
				assert.Err(a.FetchAdd(ctx, remote, 1)), assert.Err(memory.ReadAt(p, 0)))
		}
		assert.Equal(t, "allocations", testing.AllocsPerRun(300, runCalls), 0)
		assert.OK(t, err)
	})
}
