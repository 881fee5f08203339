package baseline

import "time"

// A Placement classifies two CPUs by the hardware that they share.
type Placement string

// The placements.
const (
	Siblings Placement = "siblings" // hyperthreads of one core
	Near     Placement = "near"     // two cores that share a cache
	Far      Placement = "far"      // two cores that do not
)

// Placements lists the placements, from the closest.
func Placements() []Placement { return []Placement{Siblings, Near, Far} }

const probeDuration = 2 * time.Millisecond

// detectPlacement measures the one-way latency of one cache line between c.CPUs,
// and classifies it.
func (c Config) detectPlacement() (Placement, error) {
	line := new(counter)
	latency, err := measurePingPong(c.CPUs, probeDuration, line, line)
	return c.classifyLatency(time.Duration(latency)), err
}

func (c Config) classifyLatency(latency time.Duration) Placement {
	switch {
	case latency >= c.FarLatency:
		return Far
	case latency >= c.NearLatency:
		return Near
	default:
		return Siblings
	}
}
