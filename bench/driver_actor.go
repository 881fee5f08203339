package bench

import (
	"context"
	"errors"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

const closeTimeout = 5 * time.Second

// actorDriver runs the worker in a run-to-completion actor.
type actorDriver struct {
	*engine.Engine
	adapter Adapter
	worker  *worker
	cq      *cq.CQ
	pid     *actor.PID
	done    chan struct{}
}

func openActor(a Adapter, p Params) (driver, error) {
	cfg := a.config()
	cfg.Pollers, cfg.Spin, cfg.Batch = p.Pollers, p.Spin, p.Batch
	if p.Events {
		cfg.Spin = -1
	}
	e, err := engine.Open(cfg)
	if err != nil {
		return nil, err
	}
	if a.Watch != nil {
		a.Watch(e)
	}
	return &actorDriver{Engine: e, adapter: a, done: make(chan struct{}, 1)}, nil
}

func (d *actorDriver) portInfo() (hw.PortInfo, error) {
	port, err := d.Port(d.adapter.port())
	if err != nil {
		return hw.PortInfo{}, err
	}
	return port.Info()
}

func (d *actorDriver) counters() (hw.Counters, error) { return d.Counters(d.adapter.port()) }

func (d *actorDriver) start(w *worker, depth int) (err error) {
	d.worker = w
	if d.cq, err = d.NewCQ(depth); err != nil {
		return err
	}
	if d.pid, err = d.Spawn(d.receive); err != nil {
		return err
	}
	if w.alarm, err = d.NewAlarm(func() { d.System().Root.Send(d.pid, alarmMessage{}) }); err != nil {
		return err
	}
	return d.cq.Subscribe(d.pid)
}

// alarmMessage tells the actor that the worker's alarm has expired.
type alarmMessage struct{}

func (d *actorDriver) receive(ctx actor.Context) {
	w := d.worker
	switch m := ctx.Message().(type) {
	case *cq.Batch:
		for c := range m.All() {
			w.handleCompletion(c)
		}
		w.finishBatch()
	case *qp.Event:
		w.handleEvent(m.Kind)
	case alarmMessage:
		w.postDueRequests()
	case func():
		m()
		d.done <- struct{}{}
	}
}

func (d *actorDriver) newQP(typ hw.QPType, size hw.QPSize, gidIndex int) (queuePair, error) {
	q, err := d.NewQP(engine.QPConfig{
		Type: typ, SendCQ: d.cq, QPSize: size,
		Port: d.adapter.port(), GIDIndex: gidIndex, Events: d.pid,
	})
	if err != nil {
		return queuePair{}, err
	}
	connect := q.ConnectWith
	if typ == hw.UD {
		connect = func(hw.QPAttr) error { return nil } // The engine creates a UD QP in RTS.
	}
	return queuePair{q, q.Endpoint(), connect}, nil
}

func (d *actorDriver) connConfig(size hw.QPSize) engine.ConnConfig {
	return engine.ConnConfig{SendCQ: d.cq, QPSize: size, Events: d.pid}
}

func (d *actorDriver) execute(f func()) {
	d.System().Root.Send(d.pid, f)
	<-d.done
}

func (d *actorDriver) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	var err error
	if d.pid != nil {
		err = d.cq.Unsubscribe(d.pid) // The worker would treat flushed requests as a failure.
	}
	return errors.Join(err, d.Close(ctx))
}
