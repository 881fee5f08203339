package engine

import (
	"cmp"
	"errors"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine/internal/poller"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
)

// NewCQ creates a completion queue for depth outstanding requests, summed over all the
// QPs that use it. Zero means 4096.
func (e *Engine) NewCQ(depth int) (*cq.CQ, error) {
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	queue, err := e.device.NewCQ(cmp.Or(depth, 4096))
	if err != nil {
		return nil, err
	}
	slot, err := e.pollers.NewSlot(queue.Num())
	if err != nil {
		return nil, errors.Join(err, queue.Close())
	}
	scheduler := &cqScheduler{slot, e, queue}
	c := engineapi.SpawnCQ(e.system, queue, scheduler, e.config.Batch).(*cq.CQ)
	addToRegistry(e, e.cqs, scheduler, c)
	slot.Serve(engineapi.ControlCQ(c))
	return c, nil
}

// cqScheduler implements [engineapi.Scheduler], and is its CQ's key in engine.cqs.
type cqScheduler struct {
	*poller.Slot
	engine *Engine
	queue  hw.CQ
}

// Unregister frees the poller slot, and adds the CQ's statistics to engine.closedCQStats.
func (s *cqScheduler) Unregister() {
	s.Slot.Unregister()
	stats := s.queue.Stats()
	e := s.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closedCQStats.Add(&stats)
	delete(e.cqs, s)
}

// ReportFailure terminates the connection, if any, whose QP has failed with status.
func (s *cqScheduler) ReportFailure(num hw.QPN, status hw.Status) {
	e := s.engine
	e.mu.Lock()
	c := e.conns[num]
	e.mu.Unlock()
	if c != nil {
		c.terminate(c.explainFailure(status))
	}
}
