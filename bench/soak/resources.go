package soak

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// addCloser makes c.close close object, unless err is set. It returns its arguments.
func addCloser[T interface{ Close() error }](c *connection, object T, err error) (T, error) {
	if err == nil {
		c.closers = append(c.closers, object.Close)
	}
	return object, err
}

func (c *connection) alloc(size int, access hw.Access) (hw.MR, error) {
	if c.onHeap {
		mr, err := c.node.engine.Register(make([]byte, size), access)
		return addCloser(c, mr, err)
	}
	mr, err := c.node.engine.Alloc(size, access)
	return addCloser(c, mr, err)
}

func (c *connection) newQP(typ hw.QPType, send, recv int) (*qp.QP, error) {
	q, err := c.node.engine.NewQP(engine.QPConfig{
		Type: typ, SendCQ: c.cq, Port: c.node.Port, GIDIndex: c.node.gidIndex,
		SendDepth: queueDepth, RecvDepth: queueDepth, SendSGEs: sendSGEs, RecvSGEs: recvSGEs, Inline: maxInline,
	})
	if err != nil {
		return nil, err
	}
	c.trackers[send] = requestTracker{qp: q.Num(), baseID: uint64(send) << queueShift}
	c.trackers[recv] = requestTracker{qp: q.Num(), baseID: uint64(recv) << queueShift}
	return addCloser(c, q, nil)
}

// open creates the connection's actor, CQ, memory regions and QPs, and returns their address.
func (c *connection) open() (local address, err error) {
	e := c.node.engine
	pid, err := e.Spawn(c.receive)
	if err != nil {
		return local, err
	}
	c.closers = append(c.closers, func() error { e.System().Root.Stop(pid); return nil })
	if c.cq, err = e.NewCQ(queueCount * queueDepth); err != nil {
		return local, err
	}
	c.closers = append(c.closers, c.closeCQ)
	if err := c.cq.Subscribe(pid); err != nil {
		return local, err
	}
	access := hw.FullAccess
	if !c.round.caps.Has(hw.CapAtomic) {
		access &^= hw.RemoteAtomic
	}
	if c.memory, err = c.alloc(c.round.bufferSize, access); err != nil {
		return local, err
	}
	if c.role == target && c.round.caps.Has(hw.CapInvalidate) {
		region, err := c.alloc(1, hw.RemoteRead|hw.RemoteInvalidate)
		if err != nil {
			return local, err
		}
		c.invalidateKey = region.Remote().RKey
		local.InvalidateKey = c.invalidateKey
	}
	if err := c.aux.open(&local); err != nil {
		return local, err
	}
	if c.rc, err = c.newQP(hw.RC, rcSend, rcRecv); err != nil {
		return local, err
	}
	local.RC, local.Memory = c.rc.Endpoint(), c.memory.Remote()
	return local, nil
}

// closeCQ closes the CQ and waits until its last completions are delivered, so that a
// spurious completion is still detected.
func (c *connection) closeCQ() error {
	if err := c.cq.Close(); err != nil {
		return err
	}
	select {
	case <-c.cq.Done():
		return nil
	case <-time.After(c.node.Stall):
		return fmt.Errorf("a CQ has not closed in %v", c.node.Stall)
	}
}

// stallToACKTimeoutRatio makes the ACK timeout grow with Config.Stall. The default of 30 s
// gives the harness's 500 ms.
const stallToACKTimeoutRatio = 60

// qpAttr returns the attributes that connect q to remote.
func (c *connection) qpAttr(q *qp.QP, remote hw.Endpoint) hw.QPAttr {
	attr := harness.NewQPAttr(q.Endpoint(), remote, c.node.GIDIndex != nil)
	attr.Timeout = max(attr.Timeout, c.node.Stall/stallToACKTimeoutRatio)
	if !c.round.caps.Has(hw.CapAtomic) {
		attr.Access &^= hw.RemoteAtomic
	}
	return attr
}

// start connects the QPs and starts the first round.
func (c *connection) start(remote address) error {
	c.remote = remote
	if err := errors.Join(c.rc.ConnectWith(c.qpAttr(c.rc, remote.RC)), c.aux.connect()); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.aux.start()
	c.startRound(0)
	return nil
}

// close flushes the QPs, waits for every request to complete, and frees the resources.
func (c *connection) close() {
	var hasOutstanding bool
	c.withLock(func() {
		c.stop()
		hasOutstanding = c.firstBusyTracker() != nil
	})
	var err error
	for _, q := range []*qp.QP{c.rc, c.aux.qp} {
		// Close also flushes. Alternate between the two, so that both are tested.
		if q != nil && c.id.Generation%2 == 0 {
			err = errors.Join(err, q.Flush())
		} else if q != nil {
			err = errors.Join(err, q.Close())
		}
	}
	if hasOutstanding {
		select {
		case <-c.drained:
		case <-time.After(c.node.Stall):
		}
	}
	c.withLock(func() {
		if q := c.firstBusyTracker(); q != nil {
			c.fail(q.newFailure(q.completed, Loss, "request %d has no completion, even after a flush", q.completed))
		}
	})
	c.injectLeak()
	for _, closeResource := range slices.Backward(c.closers) {
		err = errors.Join(err, closeResource())
	}
	c.withLock(func() { c.failOnError(err) })
}
