// Package fault describes the faults that can be injected into a port of the software HCA,
// to test an application on an unreliable network.
package fault

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// DefaultDown is the default for [Link].Down.
const DefaultDown = 500 * time.Millisecond

// Link holds the faults of each port of a device. The zero value injects none.
type Link struct {
	// The probability, from 0 to 1, of each fault for a packet that arrives at a udp or eth
	// port. Configure the peer likewise for the other direction. shm has no packet faults.
	Drop      float64
	Duplicate float64
	Reorder   float64 // up to three later packets overtake it
	Corrupt   float64 // one bit is flipped before the ICRC is checked

	// Flap is the mean time between outages, and Down the maximum duration of one. During
	// an outage a udp or eth port is down and drops every packet. A shm port closes its
	// sessions, which fails its RC QPs, and is usable again at once.
	Flap, Down time.Duration

	// Seed determines which packets are affected and when outages occur.
	Seed uint64
}

// OfPackets reports whether any per-packet fault is enabled.
func (l Link) OfPackets() bool { return l.Drop+l.Duplicate+l.Reorder+l.Corrupt > 0 }

// Any reports whether there is any fault.
func (l Link) Any() bool { return l.OfPackets() || l.Flap > 0 }

// LongestOutage returns Down, or its default.
func (l Link) LongestOutage() time.Duration { return cmp.Or(l.Down, DefaultDown) }

const (
	minFlap = time.Millisecond
	maxTime = 365 * 24 * time.Hour
)

// Check returns an [hw.ErrInvalid] if a field of l is out of range.
func (l Link) Check() error {
	for _, probability := range []float64{l.Drop, l.Duplicate, l.Reorder, l.Corrupt} {
		if !(probability >= 0 && probability <= 1) {
			return fmt.Errorf("%w: the chance of a fault is %g%%, expected 0%% to 100%%", hw.ErrInvalid, 100*probability)
		}
	}
	switch {
	case l.Flap != 0 && l.Flap < minFlap || l.Flap > maxTime || l.Down < 0 || l.Down > maxTime:
		return fmt.Errorf("%w: flap is %v and down %v, expected from %v to a year", hw.ErrInvalid, l.Flap, l.Down, minFlap)
	case l.Down > 0 && l.Flap == 0:
		return fmt.Errorf("%w: down is the length of a flap, and no flap is set", hw.ErrInvalid)
	}
	return nil
}
