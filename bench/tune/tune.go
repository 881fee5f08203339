// Package tune finds the settings that sustain the highest request rate within a
// latency objective.
//
// A trial is a short open-loop run of package bench. It passes if its p99 latency is
// within the objective and 99% of its requests succeed. The search changes one
// setting at a time, and keeps a change that passes at a higher rate. The best of
// many noisy trials is biased upward, so the [Outcome] is based on separate
// confirmation trials.
package tune

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine/config"
)

// Config describes a search. Only P99 is required.
type Config struct {
	// P99 is the objective: the limit of the 99th percentile latency.
	P99 time.Duration
	// Load is the traffic: by default send-bw, of 64 bytes. Its Duration is that
	// of one trial, by default 200 ms.
	Load bench.Params
	// Server and Options are as for [bench.Run].
	Server  string
	Options bench.Options
	// Progress, if set, is called after each trial.
	Progress func(Trial)
}

// A Trial is one run of the search.
type Trial struct {
	Stage string // the key of the setting that is varied, "defaults" or "confirming"
	Point
	Passed bool
}

// A Point is an offered rate and the latency measured at it.
type Point struct {
	Rate int64         `json:"rate"` // requests per second
	P99  time.Duration `json:"p99_ns"`
	// WorstP99 is the maximum of a series of trials whose median is P99, or else zero.
	WorstP99 time.Duration `json:"worst_p99_ns,omitzero"`
}

// A Status classifies the result of a search.
type Status string

// The statuses.
const (
	Tuned         Status = "tuned"        // other settings outperformed the defaults in the confirmation trials
	NoImprovement Status = "nothing-wins" // the defaults meet the objective, and no settings outperformed them
	OutOfReach    Status = "out-of-reach" // no settings met the objective at any rate
)

// Format is the version of an [Outcome]'s JSON form.
const Format = 1

// An Outcome is the result of a search.
type Outcome struct {
	Format    int           `json:"format"`
	Status    Status        `json:"verdict"`
	Objective time.Duration `json:"objective_p99_ns"`
	Load      string        `json:"load"`
	Trials    int           `json:"trials"`

	// Settings are the tuned settings if Status is Tuned, and otherwise the defaults.
	Settings config.Settings `json:"settings"`
	// Best and Defaults are the highest rates at which Settings and the defaults passed
	// the confirmation trials, or zero. Lowest is the trial with the lowest p99.
	Best     Point `json:"best,omitzero"`
	Defaults Point `json:"defaults,omitzero"`
	Lowest   Point `json:"lowest"`
}

// Run performs a search, which takes about 150 trials.
func Run(ctx context.Context, cfg Config) (*Outcome, error) {
	return runSearch(cfg, func(p bench.Params) (result bench.Result, err error) {
		err = bench.Run(ctx, cfg.Server, p, cfg.Options, func(r bench.Result) { result = r })
		return result, err
	})
}

func runSearch(cfg Config, measure func(bench.Params) (bench.Result, error)) (*Outcome, error) {
	load := &cfg.Load
	if cfg.P99 <= 0 || load.AllSizes || load.Iterations != 0 || load.Rate != 0 || load.Events || load.API == bench.Direct {
		return nil, bench.BadInput(fmt.Errorf(
			"P99 is %v and Load has AllSizes %t, Iterations %d, Rate %d, Events %t and API %q, "+
				"expected a positive P99, the actor API and the other fields unset",
			cfg.P99, load.AllSizes, load.Iterations, load.Rate, load.Events, load.API))
	}
	load.Test, load.Duration = cmp.Or(load.Test, bench.SendBW), cmp.Or(load.Duration, 200*time.Millisecond)
	if load.Test != bench.AtomicBW && load.Test != bench.AtomicLat {
		load.Size = cmp.Or(load.Size, 64)
	}
	defaults := defaultSettings(cfg.Options.Adapter)
	closedLoop, err := measure(load.WithSettings(defaults))
	if err != nil {
		return nil, err
	}
	s := &search{evaluator: newEvaluator(cfg, measure, closedLoop.MsgsPerSec), messageSize: closedLoop.Size}
	out := s.confirmOutcome(s.exploreParameters(defaults))
	out.Format, out.Objective, out.Load, out.Trials, out.Lowest = Format, cfg.P99, closedLoop.Label(), s.trialCount, s.lowestLatency
	out.Settings.Send.SignalEvery = min(cmp.Or(out.Settings.Send.SignalEvery, out.Settings.Send.List), out.Settings.Send.List)
	return out, s.err
}

// String summarizes the outcome in one line.
func (o *Outcome) String() string {
	objective := fmt.Sprintf("%s, p99 within %v", o.Load, o.Objective)
	switch {
	case o.Status == OutOfReach:
		return fmt.Sprintf("%s: out of reach. No settings passed the confirmation trials; the trial with the lowest p99 was at %s.",
			objective, o.Lowest.format())
	case o.Status == NoImprovement:
		return fmt.Sprintf("%s: no settings outperform the defaults, which sustain %s.", objective, o.Defaults.format())
	case o.Defaults.Rate == 0:
		return fmt.Sprintf("%s: the tuned settings sustain %s. The defaults miss the objective at every rate.", objective, o.Best.format())
	}
	return fmt.Sprintf("%s: the tuned settings sustain %s, and the defaults %s.", objective, o.Best.format(), o.Defaults.format())
}

func (p Point) format() string {
	if p.WorstP99 == 0 {
		return fmt.Sprintf("%d/s (p99 %v)", p.Rate, p.P99)
	}
	return fmt.Sprintf("%d/s (p99 %v in the median run, %v in the worst)", p.Rate, p.P99, p.WorstP99)
}
