package bench

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func sampleCount(t *testing.T, r Result) int64 {
	t.Helper()
	h, err := hlog.Decode(r.Histogram)
	assert.OK(t, err)
	if p50 := hlog.Percentile(h, 50); p50 != r.P50 || h.Max() != int64(r.Max) {
		t.Errorf("the histogram has p50 %d and max %d, the result %d and %d", p50, h.Max(), r.P50, r.Max)
	}
	return h.TotalCount()
}

func TestIterationAndSampleCountsAreExact(t *testing.T) {
	const n = 1001 // 15 whole post lists and a partial one
	for _, test := range Tests() {
		for _, api := range apis {
			for _, verify := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s/%s/verify=%t", test, api, verify), func(t *testing.T) {
					p := Params{Test: test, API: api, Verify: verify, Iterations: n, Size: 203}
					if test.op().IsAtomic() {
						p.Size = atomicSize
					}
					r := measureOne(t, testOptions.open, p)
					samples := int64(16)
					if test.IsLatency() {
						samples = n
					}
					if actual := sampleCount(t, r); r.Iterations != n || r.Lost != 0 || actual != samples {
						t.Errorf("%d iterations, %d lost and %d samples, expected %d, 0 and %d", r.Iterations, r.Lost, actual, n, samples)
					}
					if r.Test != test || r.API != api || r.BytesPerSec != r.MsgsPerSec*float64(p.Size) {
						t.Errorf("the result does not describe the run: %+v", r)
					}
				})
			}
		}
	}
}

func TestCountsWithQPAndBatchingOptions(t *testing.T) {
	for name, c := range map[string]struct {
		Params
		ops, samples int64
	}{
		"several QPs":        {Params{Test: SendBW, QPs: 5, PostList: 10}, 500, 50},
		"reads on QPs":       {Params{Test: ReadBW, QPs: 3, PostList: 4, SignalEvery: 2}, 300, 150},
		"atomics on QPs":     {Params{Test: AtomicBW, QPs: 3, PostList: 25}, 300, 12},
		"bidirectional":      {Params{Test: WriteBW, Bidirectional: true, QPs: 2, PostList: 20}, 400, 20},
		"signals span posts": {Params{Test: SendBW, PostList: 1, SignalEvery: 16, TxDepth: 16}, 100, 7},
		"depth of one":       {Params{Test: WriteBW, TxDepth: 1}, 100, 100},
		"pings at depth one": {Params{Test: SendLat, TxDepth: 1}, 100, 100},
		"connection manager": {Params{Test: SendBW, CM: true, QPs: 3, PostList: 10}, 300, 30},
		"events":             {Params{Test: SendBW, Events: true, PostList: 50}, 100, 2},
		"events for writes":  {Params{Test: WriteLat, Events: true}, 100, 100},
	} {
		for _, api := range apis {
			if c.CM && api == Direct {
				continue
			}
			t.Run(name+"/"+string(api), func(t *testing.T) {
				p := c.Params
				p.API, p.Iterations, p.Verify, p.Size = api, 100, true, 8
				r := measureOne(t, testOptions.open, p)
				if actual := sampleCount(t, r); r.Iterations != c.ops || actual != c.samples {
					t.Errorf("%d operations and %d samples, expected %d and %d", r.Iterations, actual, c.ops, c.samples)
				}
			})
		}
	}
}

func TestAllSizesOnUDStopAtMTU(t *testing.T) {
	p := Params{Test: SendBW, Type: hw.UD, MTU: 256, AllSizes: true, Iterations: 50, Verify: true}
	results, err := runClient(t.Context(), t, startServer(t, testOptions.open), testOptions.open, p)
	assert.OK(t, err)
	var sizes []int
	for _, r := range results {
		sizes = append(sizes, r.Size)
	}
	if actual, expected := fmt.Sprint(sizes), "[2 4 8 16 32 64 128 256]"; actual != expected {
		t.Errorf("sizes %s, expected %s", actual, expected)
	}
}

func TestUCWritesAreVerifiedInBursts(t *testing.T) {
	r := measureOne(t, testOptions.open, Params{Test: WriteBW, Type: hw.UC, Verify: true, Size: 100, TxDepth: 8, Iterations: 100})
	if r.Iterations+r.Lost != 100 {
		t.Errorf("%d arrived and %d lost, expected 100 in all", r.Iterations, r.Lost)
	}
}

func TestLostMessagesAreNotCounted(t *testing.T) {
	for _, test := range []Test{SendLat, SendBW} {
		t.Run(string(test), func(t *testing.T) {
			// A datagram with the wrong Q_Key is dropped silently.
			lossy := interceptRequests(func(_ int, wr *hw.SendWR) {
				if tag(wr.Imm).number()%10 == 9 {
					wr.Dest = &hw.Dest{AH: wr.Dest.AH, QPN: wr.Dest.QPN, QKey: wr.Dest.QKey + 1}
				}
			})
			r := measureOne(t, lossy, Params{Test: test, Type: hw.UD, Size: 64, Iterations: 30, Verify: true})
			if r.Lost < 3 || r.Iterations+r.Lost != 30 {
				t.Errorf("%d arrived and %d lost, expected 30 in all, and at least 3 lost", r.Iterations, r.Lost)
			}
		})
	}
}

func TestVerifyDetectsCorruptedData(t *testing.T) {
	const size, corruptedRequest = 1000, 1 // The first request is always posted.
	for _, test := range Tests() {
		t.Run(string(test), func(t *testing.T) {
			var source atomic.Pointer[[]byte] // the server's target region
			server := startServer(t, interceptor{onAlloc: func(region hw.MR, access hw.Access) {
				if memory := region.Bytes(); access.Has(hw.RemoteRead) {
					source.Store(&memory)
				}
			}}.open)
			p, expected := Params{Test: test, Size: size, Verify: true}, "byte 777 of 1000"
			if test.op().IsAtomic() {
				p.Size, expected = 0, "the counter was 256, expected 0"
			}
			_, err := runClient(t.Context(), t, server, interceptRequests(func(n int, wr *hw.SendWR) {
				switch {
				case n != corruptedRequest:
				case wr.Op == hw.OpFetchAdd:
					(*source.Load())[1] ^= 1
				case wr.Op == hw.OpRead:
					(*source.Load())[777] ^= 1
				default:
					wr.SGL[0].Buf[777] ^= 1
				}
			}), p)
			if !errors.Is(err, ErrMismatch) || !strings.Contains(err.Error(), expected) {
				t.Errorf("error %v, expected a mismatch containing %q", err, expected)
			}
		})
	}
}

func TestFailedRequestReportsStatusAndQPError(t *testing.T) {
	badKey := interceptRequests(func(_ int, wr *hw.SendWR) { wr.Remote.RKey++ })
	_, err := runClient(t.Context(), t, startServer(t, testOptions.open), badKey, Params{Test: WriteBW})
	assert.Contains(t, fmt.Sprint(err), "access error", "; QP 0x")
}

func TestCancelReportsWhatWasMeasured(t *testing.T) {
	for _, p := range []Params{{Test: SendLat}, {Test: SendBW, Bidirectional: true, PostList: 1, SignalEvery: 8}} {
		t.Run(string(p.Test), func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			p.Size, p.Duration, p.Verify = 64, time.Hour, true
			results, err := runClient(ctx, t, startServer(t, testOptions.open), interceptRequests(func(_ int, wr *hw.SendWR) {
				if tag(wr.Imm).phase() == measuredPhase {
					cancel()
				}
			}), p)
			if !errors.Is(err, context.Canceled) || len(results) != 1 || results[0].Iterations == 0 || results[0].Lost != 0 {
				t.Errorf("results %+v and error %v, expected one result and the context's error", results, err)
			}
		})
	}
}

func TestAllocationsAreCounted(t *testing.T) {
	// The interceptor copies each list, and each list here is one request.
	r := measureOne(t, interceptor{onPost: func([]hw.SendWR) {}}.open, Params{Test: SendLat, Iterations: 500})
	if r.AllocsPerOp < 1 {
		t.Errorf("%v allocations per operation, expected at least the interceptor's one", r.AllocsPerOp)
	}
}

func TestRunStartsASecondProcess(t *testing.T) {
	hwtest.CheckLeaks(t)
	var actual Result
	assert.OK(t, Run(t.Context(), "", Params{Test: ReadBW, Iterations: 300, Verify: true}, testOptions, func(r Result) { actual = r }))
	if actual.Iterations != 300 || actual.Size != 64<<10 {
		t.Errorf("%d reads of %d bytes, expected 300 of 64 KiB", actual.Iterations, actual.Size)
	}
}
