package bench

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

const measuredPhase = 2 // the one after the warm-up

func TestOpenLoopRecordsSampleForEveryRequest(t *testing.T) {
	const n, rate = 200, 10_000
	cases := []Params{{Test: SendBW, QPs: 3, Bidirectional: true}, {Test: WriteBW, TxDepth: 1}, {Test: SendLat, TxDepth: 1}, {Test: ReadBW, Events: true}}
	for _, test := range Tests() {
		cases = append(cases, Params{Test: test})
	}
	for _, p := range cases {
		for _, api := range apis {
			t.Run(fmt.Sprintf("%s/%s", p.Test, api), func(t *testing.T) {
				p.API, p.Rate, p.Iterations, p.Size, p.Verify = api, rate, n, 8, p.Test != WriteLat
				expected, senderCount := int64(n*max(p.QPs, 1)), int64(1)
				if p.Bidirectional {
					senderCount = 2
				}
				r := measureOne(t, testOptions.open, p)
				assert.Equal(t, "operations, samples and unsent", [3]int64{r.Iterations, sampleCount(t, r), r.Unsent}, [3]int64{expected * senderCount, expected * senderCount})
				if minDepth := time.Duration(expected) * time.Second / rate; r.Elapsed < minDepth {
					t.Errorf("took %v, but the requests were due over %v", r.Elapsed, minDepth)
				}
			})
		}
	}
}

// A stallingQP blocks in its first PostSend, and completes every request immediately.
type stallingQP struct {
	stall       time.Duration
	echo        bool // each send also produces a receive completion
	completions []hw.Completion
}

func (q *stallingQP) PostSend(wrs []hw.SendWR) (int, error) {
	time.Sleep(q.stall)
	q.stall = 0
	for _, wr := range wrs {
		if wr.Flags&hw.Unsignaled == 0 {
			q.completions = append(q.completions, hw.Completion{ID: wr.ID, Op: wr.Op})
		}
		if q.echo {
			q.completions = append(q.completions, hw.Completion{ID: wr.ID, Op: hw.OpRecv})
		}
	}
	return len(wrs), nil
}

func (q *stallingQP) Err() error { return nil }

func (q *stallingQP) PostRecv(wrs []hw.RecvWR) (int, error) { return len(wrs), nil }

// runOnFakeClock runs one phase of a new client worker on qp, in a synctest bubble.
func runOnFakeClock(t *testing.T, p Params, qp *stallingQP) *worker {
	t.Helper()
	e := assert.Must(openEndpoint(testOptions.open, p, Adapter{}))(t) // for its plan and buffers
	defer func() { assert.OK(t, e.driver.close()) }()
	w := newWorker()
	synctest.Test(t, func(t *testing.T) {
		defer func(original time.Time) { epoch = original }(epoch)
		epoch = time.Now()
		w.setUp(e.plan, e.plan.role(true), e.local, e.target, []qpState{{qp: qp}})
		w.preparePhase(phase{Size: p.Size, Iterations: p.Iterations, Duration: p.Duration, Rate: p.Rate})
		for w.startPhase(); w.running; w.finishBatch() {
			batch := qp.completions
			if qp.completions = nil; len(batch) == 0 {
				time.Sleep(time.Second / time.Duration(p.Rate))
			}
			for i := range batch {
				w.handleCompletion(&batch[i])
			}
			assert.Equal(t, "finishes within a minute", clock() < time.Minute, true)
		}
	})
	assert.Equal(t, "failed", w.hasFailed, false)
	return w
}

func TestOpenLoopSamplesIncludeStall(t *testing.T) {
	// Request i is due at i ms, and waits until the stall is over at 200 ms. The 50th
	// smallest of 100 samples is therefore 150 ms, whether or not the requests are posted.
	const stall, expectedP50 = 200 * time.Millisecond, 150 * time.Millisecond
	for _, test := range []Test{SendLat, SendBW} {
		for _, p := range []Params{{Iterations: 100}, {Duration: stall / 2}} {
			p.Test, p.Size, p.Rate = test, 64, 1000
			w := runOnFakeClock(t, p, &stallingQP{stall: stall, echo: test == SendLat})
			assert.Equal(t, "requests and samples", []int64{w.counts.Completed + w.counts.Unsent, w.samples.TotalCount()}, []int64{100, 100})
			// The first ping's sample is half of its round trip, which shifts the median by 1 ms.
			if p50 := hlog.Percentile(w.samples, 50); (p50 - expectedP50).Abs() > time.Millisecond {
				t.Errorf("%+v: p50 is %v, expected %v", p, p50, expectedP50)
			}
		}
	}
}

func TestOpenLoopAboveDeviceRateCountsUnsentRequests(t *testing.T) {
	const due = maxRate / 20
	r := measureOne(t, testOptions.open, Params{Test: WriteBW, Size: 64, QPs: 3, Rate: maxRate, Duration: time.Second / 20})
	if r.Unsent < r.Iterations || r.Iterations+r.Unsent != due || sampleCount(t, r) != due {
		t.Errorf("%d sent, %d unsent and %d samples, expected %d due and most unsent", r.Iterations, r.Unsent, sampleCount(t, r), int64(due))
	}
}

func TestOpenLoopContinuesAfterLostPing(t *testing.T) {
	lossy := interceptRequests(func(_ int, wr *hw.SendWR) {
		if n := tag(wr.Imm).number(); n == 5 || n == 19 {
			wr.Dest = &hw.Dest{AH: wr.Dest.AH, QPN: wr.Dest.QPN, QKey: wr.Dest.QKey + 1}
		}
	})
	r := measureOne(t, lossy, Params{Test: SendLat, Type: hw.UD, Iterations: 20, Rate: 1000})
	if r.Lost < 2 || r.Iterations+r.Lost != 20 {
		t.Errorf("%d arrived and %d lost, expected 20 in all, and at least 2 lost", r.Iterations, r.Lost)
	}
}

func TestCancelStopsOpenLoop(t *testing.T) {
	for _, api := range apis {
		ctx, cancel := context.WithCancel(t.Context())
		p := Params{Test: SendBW, API: api, Size: 64, Verify: true, Rate: 1, Duration: time.Hour}
		results, err := runClient(ctx, t, startServer(t, testOptions.open), interceptRequests(func(_ int, wr *hw.SendWR) {
			if tag(wr.Imm).phase() == measuredPhase {
				cancel()
			}
		}), p)
		if cancel(); !errors.Is(err, context.Canceled) || len(results) != 1 || results[0].Unsent != 0 {
			t.Errorf("results %+v and error %v, expected one result and the context's error", results, err)
		}
	}
}

func TestIntervalsSumToResultHistogram(t *testing.T) {
	hwtest.CheckLeaks(t)
	opts := testOptions
	opts.Intervals = true
	var r Result
	assert.OK(t, Run(t.Context(), "", Params{Test: ReadLat, Rate: 1000, Iterations: 500}, opts, func(result Result) { r = result }))
	sum := hlog.NewHistogram()
	for i, in := range r.Intervals {
		in.Samples.MergeInto(sum)
		if i > 0 && !in.Start.Equal(r.Intervals[i-1].End) {
			t.Errorf("interval %d does not follow the one before", i)
		}
	}
	if len(r.Intervals) < 2 || sum.TotalCount() != 500 || string(assert.Must(sum.EncodeV2())(t)) != r.Histogram {
		t.Errorf("%d intervals with %d samples, expected several that hold the result's 500", len(r.Intervals), sum.TotalCount())
	}
}
