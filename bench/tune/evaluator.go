package tune

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine/config"
)

// A rateStep is an offered rate on a logarithmic scale. Step 0 is the closed-loop
// rate of the default settings, and each step is 9% above the previous one.
type rateStep int

const (
	stepsPerDoubling rateStep = 8
	maxStep                   = 3 * stepsPerDoubling
	noStep           rateStep = math.MinInt32

	// seriesLength is the number of trials in a series. The one with the median p99
	// determines whether the series passes.
	seriesLength = 5
	// minRate is the lower bound of the search in requests per second, except that
	// the search always extends to 1/16 of the rate of step 0.
	minRate = 1000
	// minSuccessRatio is the fraction of the offered requests that must succeed.
	minSuccessRatio = 0.99
)

// An evaluator runs trials. Once err is set, every trial fails without running, so
// that the search terminates quickly.
type evaluator struct {
	Config
	measure  func(bench.Params) (bench.Result, error)
	baseRate float64 // the rate of step 0
	minStep  rateStep

	stage         string
	trialCount    int
	lowestLatency Point
	err           error
}

func newEvaluator(cfg Config, measure func(bench.Params) (bench.Result, error), baseRate float64) *evaluator {
	halvingCount := max(4, int(math.Log2(baseRate/minRate)))
	return &evaluator{Config: cfg, measure: measure, baseRate: baseRate, minStep: -stepsPerDoubling * rateStep(halvingCount)}
}

func (e *evaluator) rateAt(step rateStep) int64 {
	return max(1, int64(e.baseRate*math.Exp2(float64(step)/float64(stepsPerDoubling))))
}

// runTrial runs settings at step. If the trial cannot run, its P99 is math.MaxInt64.
func (e *evaluator) runTrial(settings config.Settings, step rateStep) Trial {
	trial := Trial{Stage: e.stage, Rate: e.rateAt(step), P99: math.MaxInt64}
	if e.err != nil {
		return trial
	}
	p := e.Load.WithSettings(settings)
	p.Rate = trial.Rate
	result, err := e.measure(p)
	if err != nil {
		// The defaults have run, so ErrInput means that the device rejects these settings.
		if !errors.Is(err, bench.ErrInput) {
			e.err = err
		}
		return trial
	}
	offered := result.Iterations + result.Lost + result.Unsent
	trial.P99 = result.P99
	trial.Passed = result.P99 <= e.P99 && float64(result.Iterations) >= minSuccessRatio*float64(offered)

	if e.trialCount++; e.trialCount == 1 || trial.P99 < e.lowestLatency.P99 {
		e.lowestLatency = trial.Point
	}
	if e.Progress != nil {
		e.Progress(trial)
	}
	return trial
}

// runSeries runs seriesLength trials of each of settings at step, and returns the
// median trial of each. The trials are interleaved, so that a change in host load
// affects all settings alike.
func (e *evaluator) runSeries(step rateStep, settings ...config.Settings) []Trial {
	trials := make([][]Trial, len(settings))
	for range seriesLength {
		for i, s := range settings {
			trials[i] = append(trials[i], e.runTrial(s, step))
		}
	}
	var summaries []Trial
	for _, series := range trials {
		slices.SortFunc(series, func(a, b Trial) int { return cmp.Compare(a.P99, b.P99) })
		median := series[seriesLength/2]
		median.WorstP99 = series[seriesLength-1].P99
		summaries = append(summaries, median)
	}
	return summaries
}
