// Package faultinject injects the faults of a [fault.Link] into the links of the software HCA.
//
// On udp and eth it wraps the medium, and drops, duplicates, reorders or corrupts received
// packets. A timer simulates link outages on every link. The HCA's lock guards all state.
package faultinject

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

// A flapper sets a port down and up at random intervals, until its HCA is closed.
type flapper struct {
	port          *hca.Port
	faults        fault.Link
	random        *rand.Rand
	closeSessions func() // if set, an outage only calls this, and has no duration
	down          bool
	timer         hca.Timer
}

func startFlapping(port *hca.Port, closeSessions func()) *flapper {
	faults := port.Faults
	f := &flapper{port: port, faults: faults, random: rand.New(rand.NewPCG(faults.Seed, uint64(port.Num))), closeSessions: closeSessions}
	if faults.Flap > 0 {
		f.timer.Fire = f.setLinkDown
		f.scheduleOutage()
	}
	return f
}

func (f *flapper) randomDuration(d time.Duration) time.Duration {
	return 1 + time.Duration(f.random.Int64N(int64(d)))
}

func (f *flapper) scheduleOutage() {
	f.port.StartTimer(&f.timer, f.faults.Flap/2+f.randomDuration(f.faults.Flap))
}

func (f *flapper) setLinkDown() {
	f.port.ReportChange(hw.EventPortDown)
	if f.closeSessions != nil {
		f.closeSessions()
		f.setLinkUp()
		return
	}
	f.down, f.timer.Fire = true, f.setLinkUp
	f.port.StartTimer(&f.timer, f.randomDuration(f.faults.LongestOutage()))
}

func (f *flapper) setLinkUp() {
	f.down, f.timer.Fire = false, f.setLinkDown
	f.port.ReportChange(hw.EventPortActive)
	f.scheduleOutage()
}

// InjectSessionFaults injects faults into a link that has sessions instead of packets. An outage
// calls closeSessions.
func InjectSessionFaults(port *hca.Port, closeSessions func()) error {
	if port.Faults.OfPackets() {
		return fmt.Errorf("%w: shm has no packets to drop, duplicate, reorder or corrupt: use udp or eth", hw.ErrInvalid)
	}
	startFlapping(port, closeSessions)
	return nil
}
