package qp

import (
	"errors"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
)

func init() { engineapi.SpawnQP = spawnQP }

func spawnQP(system *actor.ActorSystem, queue hw.QP, endpoint hw.Endpoint, events *actor.PID, hooks engineapi.QPHooks) (engineapi.Handle, error) {
	attr := hw.NewQPAttr(endpoint, endpoint)
	err := queue.Modify(hw.StateInit, attr)
	if err == nil && queue.Config().Type.IsDatagram() {
		err = hw.Connect(queue, attr)
	}
	if err != nil {
		return nil, errors.Join(err, queue.Close())
	}
	q := &QP{system: system, endpoint: endpoint, events: events, queue: queue, hooks: hooks}
	q.pid = q.mailbox.Spawn(system, "qp", q.receive)
	q.mailbox.Isolate()
	return q, nil
}
