package engine

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
)

// QPConfig describes a new QP. Only SendCQ is required.
type QPConfig struct {
	Type   hw.QPType // default RC
	SendCQ *cq.CQ
	RecvCQ *cq.CQ // default SendCQ
	SRQ    hw.SRQ // if set, replaces the QP's receive queue
	hw.QPSize

	Port     int // default 1
	GIDIndex int

	// Events, if set, receives a *qp.Event for each asynchronous event.
	Events *actor.PID
}

// NewQP creates a queue pair. Receives may be posted immediately. A UD QP can also send
// immediately; any other needs Connect first.
func (d *Domain) NewQP(cfg QPConfig) (*qp.QP, error) { return d.newQP(cfg, func() {}, func() {}) }

// newQP is NewQP with hooks. Closing the QP calls onClosing before the flush, and onClosed
// after the QP has been detached from its CQs.
func (d *Domain) newQP(cfg QPConfig, onClosing, onClosed func()) (*qp.QP, error) {
	e := d.engine
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	if cfg.SendCQ == nil {
		return nil, fmt.Errorf("%w: SendCQ is nil, expected a CQ from NewCQ", hw.ErrInvalid)
	}
	sendControl, recvControl := engineapi.ControlCQ(cfg.SendCQ), engineapi.ControlCQ(cmp.Or(cfg.RecvCQ, cfg.SendCQ))
	sendCQ, err := sendControl.Attach()
	if err != nil {
		return nil, err
	}
	recvCQ, err := recvControl.Attach()
	if err != nil {
		sendControl.Detach()
		return nil, err
	}
	detachCQs := func() {
		sendControl.Detach()
		recvControl.Detach()
	}
	q, err := d.spawnQP(cfg, sendCQ, recvCQ, onClosing, func() {
		detachCQs()
		onClosed()
	})
	if err != nil {
		detachCQs()
		return nil, err
	}
	addToRegistry(e, e.qps, q.Num(), q)
	return q, nil
}

func (d *Domain) spawnQP(cfg QPConfig, sendCQ, recvCQ hw.CQ, onClosing, onClosed func()) (*qp.QP, error) {
	e := d.engine
	if s, ok := cfg.SRQ.(*srq); ok {
		cfg.SRQ = s.SRQ
	}
	queue, err := d.pd.NewQP(hw.QPConfig{Type: cfg.Type, SendCQ: sendCQ, RecvCQ: recvCQ, SRQ: cfg.SRQ, QPSize: cfg.QPSize})
	if err != nil {
		return nil, err
	}
	endpoint, err := hw.NewEndpoint(e.device, queue, cmp.Or(cfg.Port, 1), cfg.GIDIndex)
	if err != nil {
		return nil, errors.Join(err, queue.Close())
	}
	var q *qp.QP
	handle, err := engineapi.SpawnQP(e.system, queue, endpoint, cfg.Events, engineapi.QPHooks{
		Closing: onClosing,
		Closed: func() {
			onClosed()
			removeIfCurrent(e, e.qps, endpoint.QPN, q)
		},
		Stopped: e.eventSenders.Done,
	})
	if err != nil {
		return nil, err
	}
	e.eventSenders.Add(1)
	q = handle.(*qp.QP)
	return q, nil
}
