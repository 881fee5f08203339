package tune

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	objective  = 20 * time.Microsecond
	lowLatency = 5 * time.Microsecond
)

// A deviceModel simulates a device that has the returned latency at rates up to
// capacity, and a latency of 1 ms above it.
type deviceModel func(bench.Params) (capacity int64, latency time.Duration, err error)

func (m deviceModel) measure(p bench.Params) (bench.Result, error) {
	capacity, latency, err := m(p)
	if p.Rate > capacity {
		latency = time.Millisecond
	}
	return bench.Result{Test: p.Test, Size: p.Size, Iterations: 1000, MsgsPerSec: 4e6, P99: latency}, err
}

func (m deviceModel) runTuner(t *testing.T) *Outcome {
	t.Helper()
	return assert.Must(runSearch(Config{P99: objective}, m.measure))(t)
}

func assertRateNearCapacity(t *testing.T, actual Point, capacity int64) {
	t.Helper()
	if actual.Rate > capacity || actual.Rate < capacity*9/10 || actual.P99 > objective {
		t.Errorf("point is %+v, expected a rate within 10%% below %d", actual, capacity)
	}
}

func TestSearchFindsEachSettingThatRaisesCapacity(t *testing.T) {
	out := deviceModel(func(p bench.Params) (int64, time.Duration, error) {
		capacity := int64(300_000)
		for _, isOptimal := range []bool{p.Spin == 20*time.Microsecond, p.PostList == 16, p.SignalEvery == 4, p.Inline == 64, p.Batch == 256} {
			if isOptimal {
				capacity *= 2
			}
		}
		return capacity, lowLatency, nil
	}).runTuner(t)
	assert.Equal(t, "status", out.Status, Tuned)
	assertRateNearCapacity(t, out.Defaults, 300_000)
	assertRateNearCapacity(t, out.Best, 300_000<<5)

	file := assert.Must(config.Read(bytes.NewReader(assert.Must(out.Settings.TOML())(t))))(t)
	assert.Equal(t, "send settings", file.Send, config.Send{List: 16, SignalEvery: 4, Inline: 64})
	assert.Equal(t, "poller settings", []any{file.Engine.Spin, file.Engine.Batch, file.Engine.Pollers}, []any{20 * time.Microsecond, 256, 1})
}

func TestNoiseIsNotReportedAsImprovement(t *testing.T) {
	for seed := range uint64(10) {
		random := rand.New(rand.NewPCG(seed, 0))
		out := deviceModel(func(bench.Params) (int64, time.Duration, error) {
			return 700_000 + random.Int64N(600_000), lowLatency, nil
		}).runTuner(t)
		assert.Equal(t, "status", out.Status, NoImprovement)
		assert.Equal(t, "settings", out.Settings.Send, config.Send{List: 64, SignalEvery: 64, Inline: -1})
	}
}

func TestUnconfirmedImprovementIsDiscarded(t *testing.T) {
	stage := ""
	unrepeatable := deviceModel(func(p bench.Params) (int64, time.Duration, error) {
		if p.PostList == 4 && stage != "confirming" {
			return 2e6, lowLatency, nil
		}
		return 1e6, lowLatency, nil
	})
	out := assert.Must(runSearch(Config{P99: objective, Progress: func(trial Trial) { stage = trial.Stage }}, unrepeatable.measure))(t)
	assert.Equal(t, "status", out.Status, NoImprovement)
	assertRateNearCapacity(t, out.Best, 1e6)
}

func TestTunedWhenDefaultsMissObjective(t *testing.T) {
	out := deviceModel(func(p bench.Params) (int64, time.Duration, error) {
		if p.Spin > time.Millisecond {
			return 1e6, lowLatency, nil
		}
		return 1e6, 2 * objective, nil
	}).runTuner(t)
	assert.Equal(t, "status and the defaults", []any{out.Status, out.Defaults}, []any{Tuned, Point{}})
	assertRateNearCapacity(t, out.Best, 1e6)
}

func TestOutOfReachReportsLowestP99(t *testing.T) {
	out := deviceModel(func(bench.Params) (int64, time.Duration, error) { return 1e6, 2 * objective, nil }).runTuner(t)
	assert.Equal(t, "status and lowest p99", []any{out.Status, out.Lowest.P99}, []any{OutOfReach, 2 * objective})
}

func TestRejectedSettingsAreSkippedAndOtherErrorsAbortSearch(t *testing.T) {
	linkErr, failureCount := errors.New("the link is down"), 0
	_, err := runSearch(Config{P99: objective}, deviceModel(func(p bench.Params) (int64, time.Duration, error) {
		switch {
		case p.Inline > 0:
			return 0, 0, bench.BadInput(errors.New("no inline data"))
		case p.Batch != 64:
			failureCount++
			return 0, 0, linkErr
		}
		return 1e6, lowLatency, nil
	}).measure)
	assert.Error(t, err, linkErr, "link")
	assert.Equal(t, "failed trials", failureCount, 1)
}
