package soft

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/ring"
)

type qp struct {
	driver.Object
	owner  *device
	pd     *pd
	config hw.QPConfig
	driver *driver.QP
	device *hca.QP

	block      []byte
	send, recv format.Ring
}

func (p *pd) NewQP(cfg hw.QPConfig) (hw.QP, error) {
	queues, err := driver.CheckQPConfig[cq, srq](&cfg, hca.Limits)
	if err != nil {
		return nil, fmt.Errorf("create QP: %w", err)
	}
	uses := []*driver.Object{&p.Object, &queues.SendCQ.Object, &queues.RecvCQ.Object}
	if queues.SRQ != nil {
		uses = append(uses, &queues.SRQ.Object)
	}
	q := &qp{owner: p.owner, pd: p, config: cfg}
	if err := p.owner.objects.Create(&q.Object, "QP", uses, func() (func() error, error) { return q.free, q.build(queues) }); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *qp) build(queues driver.Queues[cq, srq]) (err error) {
	d, cfg := q.owner, q.config
	deviceCfg := hca.QPConfig{Type: cfg.Type, PD: q.pd.num(), Size: cfg.QPSize, SendCQ: queues.SendCQ.device, RecvCQ: queues.RecvCQ.device}
	driverCfg := driver.QPConfig{
		Type:       cfg.Type,
		Size:       cfg.QPSize,
		SendCQ:     queues.SendCQ.driver,
		RecvCQ:     queues.RecvCQ.driver,
		MaxMessage: hca.Limits.MaxMessageSize,
		Caps:       d.info.Caps,
		CheckDest:  q.checkDest,
		Rings:      q.resetRings,
	}
	if queues.SRQ != nil {
		deviceCfg.SRQ, deviceCfg.Size.RecvSGEs, driverCfg.SRQ = queues.SRQ.device, queues.SRQ.config.SGEs, queues.SRQ.driver
	} else {
		q.recv.Geometry = d.format.RecvGeometry(cfg.RecvDepth, cfg.RecvSGEs)
	}
	if q.send.Geometry, err = d.format.SendGeometry(q.sendQueue(nil), cfg.QPSize); err != nil {
		return err
	}
	q.send.Offset, q.recv.Offset = d.format.RingOffsets(q.send.Geometry, q.recv.Geometry)
	if q.block, err = d.newRings(&q.send, &q.recv); err != nil {
		return err
	}

	d.hca.Lock()
	q.device, err = d.hca.NewQP(deviceCfg)
	d.hca.Unlock()
	if err != nil {
		d.arena.Free(q.block)
		return err
	}
	q.send.Num, q.recv.Num, driverCfg.Num = uint32(q.Num()), uint32(q.Num()), q.Num()
	q.send.Doorbell = ring.NewSoftwareDoorbell(q.device.Doorbell)
	if q.driver, err = driver.NewQP(driverCfg); err != nil {
		q.destroy()
		d.arena.Free(q.block)
	}
	return err
}

// resetRings clears the QP's rings, and creates their writers and readers.
func (q *qp) resetRings() (send format.SendWriter, recv format.RecvWriter) {
	f, h := q.owner.format, q.owner.hca
	if q.driver != nil {
		clear(q.block)
	}
	var recvReader format.RecvReader
	if q.config.SRQ == nil {
		recv, recvReader = f.RecvWriter(q.recv), f.RecvReader(q.recv)
	}
	send = f.SendWriter(q.send, q.sendQueue(q.origin))
	h.Lock()
	defer h.Unlock()
	q.device.SetRings(f.SendReader(q.send, q.sendQueue(q.device.Origin)), recvReader)
	return send, recv
}

func (q *qp) sendQueue(origin func() format.SourceAddress) format.SendQueue {
	t := q.config.Type
	return format.SendQueue{Type: t, Checksums: driver.OffloadsChecksums(t, q.owner.info.Caps), GetSource: origin}
}

func (q *qp) origin() format.SourceAddress {
	h := q.owner.hca
	h.Lock()
	defer h.Unlock()
	return q.device.Origin()
}

// checkDest also looks up a special QP's P_Key and GID, which go into each request.
func (q *qp) checkDest(dest *hw.Dest) error {
	if err := driver.CheckAH(&q.pd.Object, dest.AH); err != nil || !q.config.Type.IsSpecial() {
		return err
	}
	port := q.origin().Port
	if port.LinkLayer == 0 {
		return nil // The request is flushed.
	}
	if _, path := dest.AH.Query(); path.Global && (int(path.GIDIndex) >= len(port.GIDs) || port.GIDs[path.GIDIndex] == hw.GID{}) {
		return fmt.Errorf("%w: the address handle's GID index %d is empty now", hw.ErrInvalid, path.GIDIndex)
	}
	if q.config.Type == hw.GSI {
		return driver.CheckPKey(&port, dest.PKeyIndex)
	}
	return nil
}

func (q *qp) destroy() {
	h := q.owner.hca
	h.Lock()
	defer h.Unlock()
	q.device.Destroy()
}

func (q *qp) free() error {
	q.driver.Close(q.destroy)
	q.owner.arena.Free(q.block)
	return nil
}

func (q *qp) Num() hw.QPN         { return q.device.Num }
func (q *qp) Config() hw.QPConfig { return q.config }

// withDeviceQP calls f with the device side of the QP under the HCA's lock, unless the QP
// is closed.
func (q *qp) withDeviceQP(f func(*hca.QP) error) error {
	h := q.owner.hca
	h.Lock()
	defer h.Unlock()
	if h.QP(q.Num()) != q.device {
		return driver.ErrQPClosed
	}
	return f(q.device)
}

func (q *qp) Query() (state hw.State, attr hw.QPAttr, err error) {
	err = q.withDeviceQP(func(device *hca.QP) error {
		state, attr = device.State, device.Attr
		return nil
	})
	return state, attr, err
}

func (q *qp) Join(group hw.GID) error {
	return q.withDeviceQP(func(device *hca.QP) error { return device.Join(group) })
}

func (q *qp) Leave(group hw.GID) error {
	return q.withDeviceQP(func(device *hca.QP) error { return device.Leave(group) })
}

func (q *qp) Modify(to hw.State, attr hw.QPAttr) error {
	return q.driver.Modify(to, func() error {
		return q.withDeviceQP(func(device *hca.QP) error { return device.Modify(to, attr) })
	})
}

func (q *qp) Err() error {
	h := q.owner.hca
	h.Lock()
	defer h.Unlock()
	return q.device.Err()
}

func (q *qp) RevokeAccess() error {
	return q.withDeviceQP(func(device *hca.QP) error {
		device.RevokeAccess()
		return nil
	})
}

func (q *qp) DetachBuffers(id uint64) bool {
	h := q.owner.hca
	q.driver.VisitOutstanding(id, func(index uint32) {
		h.Lock()
		defer h.Unlock()
		q.device.DetachBuffers(hca.Seq(index))
	})
	return true
}

func (q *qp) PostSend(wrs []hw.SendWR) (int, error) {
	q.owner.hca.Prefetcher.Prefetch()
	return q.driver.PostSend(wrs)
}

func (q *qp) PostRecv(wrs []hw.RecvWR) (int, error) {
	n, err := q.driver.PostRecv(wrs)
	q.device.RecvPosted()
	return n, err
}
