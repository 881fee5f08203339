//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type qp struct {
	driver.Object
	device *device
	config hw.QPConfig
	num    hw.QPN
	queues driver.Queues[cq, srq]
	driver *driver.QP
	rings  qpRings

	lastWQE  chan struct{} // signaled when the failed QP stops consuming SRQ entries
	stopping atomic.Bool   // set during a reset or Close, to suppress EventQPLastWQE
	failed   atomic.Bool   // known to be in ERROR; maintained on rxe only

	// mu guards the fields below. Lock order: the driver's locks, mu, port.mu.
	mu         sync.Mutex
	kernel     ibv.QP
	closed     bool
	reachedRTR bool     // since the last reset
	state      hw.State // as last set or queried
	attr       hw.QPAttr
	groups     map[hw.GID]io.Closer
}

var typeCaps = [...]hw.Caps{hw.UC: hw.CapUC, hw.UD: hw.CapUD, hw.SMI: hw.CapSpecialQPs, hw.GSI: hw.CapSpecialQPs}

func (p *pd) NewQP(cfg hw.QPConfig) (hw.QP, error) {
	d := p.device
	queues, err := driver.CheckQPConfig[cq, srq](&cfg, d.info.Limits)
	if err == nil {
		err = d.requireCaps(typeCaps[cfg.Type])
	}
	if err != nil {
		return nil, fmt.Errorf("create QP: %w", err)
	}
	uses := []*driver.Object{&p.Object, &queues.SendCQ.Object, &queues.RecvCQ.Object}
	if queues.SRQ != nil {
		uses = append(uses, &queues.SRQ.Object)
	}
	q := &qp{device: d, config: cfg, queues: queues, lastWQE: make(chan struct{}, 1)}
	if err := d.create(&q.Object, "QP", uses, func() (func() error, error) { return q.free, q.createInKernel(p) }); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *qp) createInKernel(p *pd) (err error) {
	d, cfg, queues := q.device, q.config, q.queues
	kernelCfg := ibv.QPConfig{Type: cfg.Type, Size: cfg.QPSize, SendCQ: queues.SendCQ.kernel, RecvCQ: queues.RecvCQ.kernel}
	driverCfg := driver.QPConfig{
		Type:               cfg.Type,
		Size:               cfg.QPSize,
		SendCQ:             queues.SendCQ.driver,
		RecvCQ:             queues.RecvCQ.driver,
		MaxMessage:         d.info.Limits.MaxMessageSize,
		Caps:               d.info.Caps,
		CheckDest:          func(dest *hw.Dest) error { return driver.CheckAH(&p.Object, dest.AH) },
		ReportsChecksums:   d.path == libraryPath{},
		NeedsSoftwareFlush: true,
	}
	if queues.SRQ != nil {
		kernelCfg.SRQ, driverCfg.SRQ = queues.SRQ.kernel, queues.SRQ.driver
	}
	if q.kernel, q.rings, err = d.path.newQP(p.kernel, kernelCfg); err != nil {
		return err
	}
	q.num = q.kernel.Num()
	driverCfg.Num, driverCfg.Rings = q.num, q.rings.newWriters
	if q.driver, err = driver.NewQP(driverCfg); err != nil {
		defer q.rings.free()
		return errors.Join(err, q.kernel.Close())
	}
	d.qps.add(q.num, q)
	return nil
}

func (q *qp) free() (err error) {
	q.driver.Close(func() {
		q.flushAndDrain()
		q.mu.Lock()
		defer q.mu.Unlock()
		q.closed = true
		err = errors.Join(q.leaveAll(), q.kernel.Close())
	})
	q.device.qps.remove(q.num)
	q.rings.free()
	q.raiseFlushEvents()
	return err
}

func (q *qp) Num() hw.QPN         { return q.num }
func (q *qp) Config() hw.QPConfig { return q.config }

func (q *qp) PostSend(wrs []hw.SendWR) (int, error) { return q.driver.PostSend(wrs) }

func (q *qp) PostRecv(wrs []hw.RecvWR) (int, error) {
	n, err := q.driver.PostRecv(wrs)
	if n > 0 && q.failed.Load() {
		q.flushLateReceives()
	}
	return n, err
}

// withLock runs f with q.mu held, unless the QP is closed.
func (q *qp) withLock(f func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return driver.ErrQPClosed
	}
	return f()
}

// Err returns nil: libibverbs reports no cause beyond a completion's status.
func (*qp) Err() error { return nil }

// DetachBuffers returns false: an adapter cannot release the buffers of a posted request.
func (*qp) DetachBuffers(uint64) bool { return false }
