// Package baseline measures dpeng against three baselines: UCX, Go's TCP, and the
// hardware limit (the same data movement without verbs).
//
// A hypervisor may migrate virtual CPUs between hyperthreads of one core, cores
// that share a cache and cores that do not, which changes every measurement
// severalfold. [Compare] therefore alternates short samples of dpeng and of the
// row's reference baseline, and detects the CPU placement with a cache line
// ping-pong before and after each sample. A pair of samples is discarded if the
// placement changed. [WriteMarkdown] and [SavePlot] report the median of the
// pairs' ratios for each placement.
package baseline

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/dpeng/dpeng/bench"
)

// A Baseline is an implementation to measure dpeng against.
type Baseline string

// The baselines.
const (
	UCX           Baseline = "ucx"            // the fastest equivalent test and transport of ucx_perftest
	TCP           Baseline = "tcp"            // two Go processes on loopback, with the fastest CPU affinity
	HardwareLimit Baseline = "hardware-limit" // two pinned threads, without verbs
)

// CPUs holds the CPU numbers of the client and the server.
type CPUs [2]int

// Config describes a comparison.
type Config struct {
	Baselines []Baseline
	CPUs      CPUs
	// PairCount is the number of sample pairs at one placement that completes a row.
	PairCount int
	// Placement, if set, restricts sampling to that CPU placement.
	Placement Placement
	// SampleDuration is the approximate duration of one sample of one program.
	SampleDuration time.Duration
	// RowTimeout is the time after which a row completes with fewer than PairCount pairs.
	RowTimeout time.Duration
	// NearLatency and FarLatency are the minimum one-way cache line latencies of
	// the placements Near and Far.
	NearLatency, FarLatency time.Duration
	// UCXPerftest is the program's path, or its name in PATH.
	UCXPerftest string
	Logger      *slog.Logger
}

// A runner measures a program for about d. It returns one sample: the median
// latency in nanoseconds, or the rate in messages per second.
type runner func(ctx context.Context, d time.Duration) (float64, error)

// Samples holds the measurements of one row at one placement.
type Samples struct {
	Dpeng     []float64
	Baselines map[Baseline][]float64 // element i of the reference baseline is paired with Dpeng[i]

	reference   Baseline
	bestVariant map[Baseline]variant // the fastest variant at this placement
}

// Ratio returns the median, over the pairs, of dpeng's sample divided by the
// reference baseline's. The reference is UCX for [Verbs] rows, and otherwise TCP.
func (s *Samples) Ratio() float64 {
	ratios := make([]float64, len(s.Baselines[s.reference]))
	for i, sample := range s.Baselines[s.reference] {
		ratios[i] = s.Dpeng[i] / sample
	}
	return median(ratios)
}

// median returns 0 for no values.
func median(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// An Outcome holds all samples of a row.
type Outcome struct {
	Row
	ByPlacement        map[Placement]*Samples
	DiscardedPairCount int // pairs during which the placement changed
}

// ServeIfChild must be the first call in the main function of a program that calls [Compare].
func ServeIfChild() {
	bench.ServeIfChild()
}

// Compare measures a row. On error, the Outcome holds the samples taken so far.
func Compare(ctx context.Context, row Row, cfg Config) (Outcome, error) {
	if row.Level != Verbs { // Only TCP has an equivalent of these levels.
		cfg.Baselines = slices.DeleteFunc(slices.Clone(cfg.Baselines), func(p Baseline) bool { return p != TCP })
	}
	c := &comparison{
		Config:          cfg,
		outcome:         newOutcome(row),
		detectPlacement: cfg.detectPlacement,
		dpeng:           newDpengRunner(row, cfg.CPUs),
		variants: map[Baseline][]variant{
			UCX:           newUCXVariants(row, cfg),
			TCP:           newTCPVariants(row, cfg.CPUs),
			HardwareLimit: {{run: row.Link.newLimitRunner(row, cfg.CPUs)}},
		},
	}
	if err := c.run(ctx); err != nil {
		return c.outcome, fmt.Errorf("%s: %w", row.Name, err)
	}
	return c.outcome, nil
}

func newOutcome(row Row) Outcome {
	o := Outcome{Row: row, ByPlacement: map[Placement]*Samples{}}
	for _, placement := range Placements() {
		o.ByPlacement[placement] = &Samples{Baselines: map[Baseline][]float64{}, reference: row.reference(), bestVariant: map[Baseline]variant{}}
	}
	return o
}

func newDpengRunner(row Row, cpus CPUs) runner {
	if row.Level != Verbs {
		return newWorkload(row, row.Link.Device).newRunner(pinToCPU(cpus[0]), pinToCPU(cpus[1]))
	}
	return func(ctx context.Context, d time.Duration) (sample float64, err error) {
		params := bench.Params{Test: row.Test, Size: row.Size, API: row.API, Duration: d}
		opts := bench.Options{Device: row.Link.Device, CPUs: cpus[:]}
		err = bench.Run(ctx, "", params, opts, func(r bench.Result) {
			sample = r.MsgsPerSec
			if row.Test.IsLatency() {
				sample = float64(r.P50)
			}
		})
		return sample, err
	}
}

// A variant is one configuration of a baseline.
type variant struct {
	name string
	run  runner
}

// A comparison is the state of one call to Compare.
type comparison struct {
	Config
	outcome         Outcome
	detectPlacement func() (Placement, error)
	dpeng           runner
	variants        map[Baseline][]variant
}

func (c *comparison) run(ctx context.Context) error {
	for start := time.Now(); !c.hasEnoughPairs() && time.Since(start) < c.RowTimeout; {
		placement, err := c.detectPlacement()
		if err != nil {
			return err
		}
		if c.Placement == "" || placement == c.Placement {
			err = c.measureRound(ctx, placement)
		} else {
			time.Sleep(c.SampleDuration)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) hasEnoughPairs() bool {
	return slices.ContainsFunc(Placements(), func(placement Placement) bool { return len(c.outcome.ByPlacement[placement].Dpeng) >= c.PairCount })
}

// measureRound measures one pair and then the remaining baselines, and stops early
// if the placement changes. If a baseline has no best variant at this placement
// yet, the round only selects that variant.
func (c *comparison) measureRound(ctx context.Context, placement Placement) error {
	s := c.outcome.ByPlacement[placement]
	for _, baseline := range c.Baselines {
		if s.bestVariant[baseline].run == nil {
			return c.selectBestVariant(ctx, placement, baseline)
		}
	}
	if isStable, err := c.measurePair(ctx, placement); !isStable {
		return err
	}
	for _, baseline := range c.Baselines {
		if baseline == s.reference {
			continue
		}
		samples, err := c.collectSamples(ctx, placement, c.SampleDuration, s.bestVariant[baseline].run)
		if samples == nil {
			return err
		}
		s.Baselines[baseline] = append(s.Baselines[baseline], samples[0])
	}
	return nil
}

// measurePair takes one sample each of dpeng and the reference baseline,
// alternating which runs first. It reports whether the placement stayed the same.
func (c *comparison) measurePair(ctx context.Context, placement Placement) (isStable bool, err error) {
	s := c.outcome.ByPlacement[placement]
	runners, dpengIndex, reference := []runner{c.dpeng}, 0, s.bestVariant[s.reference].run
	if reference != nil {
		dpengIndex = len(s.Dpeng) % 2
		runners = slices.Insert(runners, 1-dpengIndex, reference)
	}
	samples, err := c.collectSamples(ctx, placement, c.SampleDuration, runners...)
	if samples == nil {
		if err == nil {
			c.outcome.DiscardedPairCount++
		}
		return false, err
	}
	s.Dpeng = append(s.Dpeng, samples[dpengIndex])
	attrs := []any{"row", c.outcome.Name, "cores", placement, "dpeng", c.outcome.formatSample(samples[dpengIndex])}
	if reference != nil {
		s.Baselines[s.reference] = append(s.Baselines[s.reference], samples[1-dpengIndex])
		attrs = append(attrs, string(s.reference), c.outcome.formatSample(samples[1-dpengIndex]))
	}
	c.Logger.Info("pair", attrs...)
	return true, nil
}

// selectBestVariant samples each variant of baseline and stores the fastest for
// placement. It stores nothing if the placement changes.
func (c *comparison) selectBestVariant(ctx context.Context, placement Placement, baseline Baseline) error {
	var samples []float64
	for _, v := range c.variants[baseline] {
		sample, err := c.collectSamples(ctx, placement, c.SampleDuration/2, v.run)
		if sample == nil {
			return err
		}
		samples = append(samples, sample[0])
	}
	fastest := slices.Max(samples)
	if c.outcome.Test.IsLatency() {
		fastest = slices.Min(samples)
	}
	c.outcome.ByPlacement[placement].bestVariant[baseline] = c.variants[baseline][slices.Index(samples, fastest)]
	return nil
}

// collectSamples calls each runner once, for d. It returns nil if a runner fails or
// the CPUs are no longer at placement.
func (c *comparison) collectSamples(ctx context.Context, placement Placement, d time.Duration, runners ...runner) ([]float64, error) {
	samples := make([]float64, len(runners))
	for i, run := range runners {
		var err error
		if samples[i], err = run(ctx, d); err != nil {
			return nil, err
		}
		if current, err := c.detectPlacement(); err != nil || current != placement {
			return nil, err
		}
	}
	return samples, nil
}
