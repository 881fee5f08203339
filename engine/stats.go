package engine

import (
	"maps"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// Stats holds an engine's cumulative counters and current object counts.
// Package engine/metrics exports the same values to Prometheus.
type Stats struct {
	// WorkStats is summed over all CQs, including the connection manager's.
	hw.WorkStats
	// Ports has the counters of port n at index n-1. It is empty once the engine is closed.
	Ports []hw.Counters

	QPs, CQs, Conns int

	Pollers, PollersAwake int
	// Busy is the time that pollers spent finding work and running handlers. Its
	// increase per second, divided by Pollers, is their utilization.
	Busy time.Duration
	// Sleeps counts the times that a poller went to sleep, and Replaced the pollers
	// that were removed from service because a handler blocked them.
	Sleeps, Replaced uint64
}

// Stats returns a snapshot. Its cost is proportional to the number of QPs.
// The counters are always enabled.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	s := Stats{WorkStats: e.closedCQStats, QPs: len(e.qps), CQs: len(e.cqs), Conns: len(e.conns), Pollers: e.config.Pollers}
	schedulers := slices.Collect(maps.Keys(e.cqs))
	e.mu.Unlock()
	for _, scheduler := range schedulers {
		cqStats := scheduler.queue.Stats()
		s.Add(&cqStats)
	}
	for _, p := range e.ports {
		if counters, err := e.Counters(p.Num()); err == nil {
			s.Ports = append(s.Ports, counters)
		}
	}
	s.PollersAwake = e.pollers.AwakeCount()
	s.Busy, s.Sleeps, s.Replaced = e.pollers.Stats()
	return s
}
