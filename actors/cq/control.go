package cq

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/recovery"
)

func init() {
	engineapi.SpawnCQ = spawnCQ
	engineapi.ControlCQ = func(handle engineapi.Handle) engineapi.CQControl { return control{handle.(*CQ)} }
}

func spawnCQ(system *actor.ActorSystem, queue hw.CQ, scheduler engineapi.Scheduler, batchSize int) engineapi.Handle {
	c := &CQ{
		system:    system,
		logger:    recovery.GuardLogger(system.Logger()),
		queue:     queue,
		scheduler: scheduler,
		wake:      scheduler.Wake,
		done:      make(chan struct{}),
		buffer:    make([]hw.Completion, batchSize),
	}
	c.pid = c.mailbox.Spawn(system, "cq", c.receive)
	return c
}

// control implements [engineapi.CQControl].
type control struct{ cq *CQ }

func (c control) Poll(arm bool) bool {
	if !c.cq.mailbox.TryAcquire() {
		return false
	}
	foundWork := c.cq.poll(arm)
	c.cq.mailbox.Release()
	return foundWork
}

func (c control) Attach() (hw.CQ, error) {
	c.cq.mu.Lock()
	defer c.cq.mu.Unlock()
	if c.cq.isClosed {
		return nil, errClosed
	}
	c.cq.attachCount++
	return c.cq.queue, nil
}

func (c control) Detach() {
	c.cq.mu.Lock()
	defer c.cq.mu.Unlock()
	c.cq.attachCount--
}

func (c control) Scheduler() engineapi.Scheduler { return c.cq.scheduler }
