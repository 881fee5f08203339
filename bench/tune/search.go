package tune

import (
	"math"
	"time"

	"github.com/dpeng/dpeng/engine/config"
)

// minImprovement is the rate increase, 19%, that makes settings count as better.
const minImprovement rateStep = 2

// A search decides which trials its evaluator runs.
type search struct {
	*evaluator
	messageSize int
}

// A candidate is a set of settings, and the highest step at which they have passed.
type candidate struct {
	settings config.Settings
	step     rateStep
}

// exploreParameters varies one parameter at a time, starting from settings. It returns
// the best candidate, and the candidate of the unchanged settings.
func (s *search) exploreParameters(settings config.Settings) (best, defaults candidate) {
	s.stage = "defaults"
	highest, closest := s.searchDownward(settings)
	defaults = candidate{settings, highest}
	best = defaults
	for _, p := range listParameters(s.messageSize) {
		s.stage = p.name
		for _, setValue := range p.setters {
			next, targetStep := best.settings, best.step+minImprovement
			if best.step == noStep {
				targetStep = closest
			}
			if setValue(&next); s.isEquivalent(next, best.settings) || !s.passesAt(next, targetStep) {
				continue
			}
			// If best.settings also pass at targetStep, the gain comes from a change in host load.
			if !s.passesAt(best.settings, targetStep) {
				best.settings = next
			}
			if best.step = s.searchUpward(best.settings, targetStep); s.isEquivalent(best.settings, settings) {
				defaults = best
			}
		}
	}
	return best, defaults
}

// searchDownward halves the rate until settings pass, and then searches upward. It
// cannot bisect, because low rates may also fail: pollers sleep between requests. If
// no rate passes, highest is noStep and closest is the step with the lowest p99.
func (s *search) searchDownward(settings config.Settings) (highest, closest rateStep) {
	lowestP99 := time.Duration(math.MaxInt64)
	for step := rateStep(0); step >= s.minStep; step -= stepsPerDoubling {
		trial := s.runTrial(settings, step)
		if trial.Passed {
			return s.searchUpward(settings, step), step
		}
		if trial.P99 < lowestP99 {
			lowestP99, closest = trial.P99, step
		}
	}
	return noStep, closest
}

// searchUpward returns the highest step at which settings pass, starting from a step
// at which they do.
func (s *search) searchUpward(settings config.Settings, step rateStep) rateStep {
	for stride := stepsPerDoubling / 2; stride > 0; {
		if step+stride <= maxStep && s.passesAt(settings, step+stride) {
			step += stride
		} else {
			stride /= 2
		}
	}
	return step
}

// passesAt runs up to two trials, because a single host stall can fail one.
func (s *search) passesAt(settings config.Settings, step rateStep) bool {
	for range 2 {
		if s.runTrial(settings, step).Passed {
			return true
		}
	}
	return false
}

// isEquivalent reports whether a and b result in the same benchmark parameters.
func (s *search) isEquivalent(a, b config.Settings) bool {
	return s.Load.WithSettings(a) == s.Load.WithSettings(b)
}

// confirmOutcome repeats the measurement of both candidates in new trials, and compares them.
func (s *search) confirmOutcome(best, defaults candidate) *Outcome {
	s.stage = "confirming"
	out := &Outcome{Status: NoImprovement, Settings: defaults.settings}
	defaults.step, out.Defaults = s.confirmCandidate(defaults)
	out.Best = out.Defaults
	if out.Defaults.Rate == 0 {
		out.Status = OutOfReach
	}
	if s.isEquivalent(best.settings, defaults.settings) {
		return out
	}
	step, point := s.confirmCandidate(best)
	if step == noStep || step < defaults.step+minImprovement {
		return out
	}
	switch medians := s.runSeries(step-1, best.settings, defaults.settings); {
	case medians[1].Passed:
		out.Status, out.Best, out.Defaults = NoImprovement, medians[1].Point, medians[1].Point
	case medians[0].Passed || defaults.step == noStep:
		out.Status, out.Settings, out.Best = Tuned, best.settings, point
	}
	return out
}

// confirmCandidate returns the highest step at which a series of c.settings passes, or
// noStep. It searches downward from c.step with a growing stride.
func (s *search) confirmCandidate(c candidate) (rateStep, Point) {
	for step, stride := c.step, rateStep(1); step >= s.minStep; step, stride = step-stride, min(2*stride, stepsPerDoubling) {
		if summary := s.runSeries(step, c.settings)[0]; summary.Passed {
			return step, summary.Point
		}
	}
	return noStep, Point{}
}
