package soak

import (
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/fault"
)

const (
	// maxSurvivableOutage is the longest outage on each side that a QP's retries must survive.
	maxSurvivableOutage = time.Second
	// eventDelay bounds how long an outage takes to be reported, on this host or a peer.
	eventDelay = time.Second
)

// A flapMonitor tracks the port's down and up events.
type flapMonitor struct {
	canFailQP  bool // the injected flaps can legitimately fail a QP
	count      atomic.Uint64
	down       atomic.Bool
	lastUpTime atomic.Time // when the port last returned to ACTIVE
}

func (f *flapMonitor) subscribe(e *engine.Engine, p *port.Port, faults fault.Link, layer hw.LinkLayer) error {
	longest := faults.LongestOutage()
	f.canFailQP = faults.Flap > 0 && (layer == hw.InfiniBand || longest > maxSurvivableOutage || faults.Flap < 4*longest)
	pid, err := e.Spawn(func(ctx actor.Context) {
		switch event, ok := ctx.Message().(*port.Event); {
		case ok && event.Kind == hw.EventPortDown:
			f.count.Inc()
			f.down.Store(true)
		case ok && event.Kind == hw.EventPortActive && f.down.Load():
			f.lastUpTime.Store(time.Now())
			f.down.Store(false)
		}
	})
	if err == nil {
		p.Subscribe(pid)
	}
	return err
}

// explainsDisconnect reports whether an injected flap can have failed a connection that was
// created at createdAt. It waits briefly for a port event that is not yet delivered.
func (f *flapMonitor) explainsDisconnect(createdAt time.Time) bool {
	flapped := func() bool { return f.down.Load() || f.lastUpTime.Load().After(createdAt.Add(-eventDelay)) }
	for start := time.Now(); f.canFailQP && !flapped() && time.Since(start) < eventDelay/4; {
		time.Sleep(eventDelay / 100)
	}
	return f.canFailQP && flapped()
}
