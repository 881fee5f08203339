//go:build verbs && cgo

package verbs

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
)

// lastWQETimeout bounds the wait for IBV_EVENT_QP_LAST_WQE_REACHED.
const lastWQETimeout = time.Second

func (q *qp) Query() (state hw.State, attr hw.QPAttr, err error) {
	err = q.withLock(func() error {
		err := q.refreshState()
		state, attr = q.state, q.attr
		return err
	})
	return state, attr, err
}

// refreshState updates q.state, which the device changes on an error. The caller holds q.mu.
func (q *qp) refreshState() error {
	switch {
	case q.device.isLost():
		q.state = hw.StateError
	case q.state >= hw.StateRTR && q.state != hw.StateError:
		state, err := q.kernel.QueryState()
		if err != nil {
			return fmt.Errorf("query QP: %w", err)
		}
		q.state = state
	}
	return nil
}

func (q *qp) Modify(to hw.State, attr hw.QPAttr) error {
	err := q.driver.Modify(to, func() error {
		if to == hw.StateReset {
			q.flushAndDrain()
		}
		return q.withLock(func() error { return q.transition(to, attr) })
	})
	switch {
	case err != nil && to == hw.StateError && q.device.isLost():
		return nil // flushAfterLoss flushes the QP.
	case err != nil:
		return fmt.Errorf("move QP to %v: %w", to, err)
	case to == hw.StateReset:
		q.raiseFlushEvents()
	case to == hw.StateError && q.device.isRXE():
		q.detectFailure()
	}
	return nil
}

func (q *qp) transition(to hw.State, given hw.QPAttr) error {
	d := q.device
	if err := cmp.Or(d.err(), q.refreshState()); err != nil {
		return err
	}
	next, err := driver.Transition{Type: q.config.Type, From: q.state, To: to, Ports: d, MaxRDAtomic: d.info.Limits.MaxRDAtomic}.Apply(q.attr, given)
	switch {
	case err != nil:
	case to == hw.StateSQD:
		err = d.requireCaps(hw.CapSQD)
	case to == hw.StateReset:
		err = q.leaveAll()
	case len(q.groups) > 0 && next.Port != q.attr.Port:
		err = fmt.Errorf("%w: leave the QP's multicast groups before changing its port", hw.ErrBusy)
	}
	if err != nil {
		return err
	}
	if err := q.kernel.Modify(q.state, to, q.toKernelAttr(next)); err != nil {
		return explainPath(next.Path, err)
	}
	q.state, q.attr = to, next
	q.rings.setQKey(next.QKey)
	q.reachedRTR = to == hw.StateRTR || q.reachedRTR && to != hw.StateReset
	if to == hw.StateReset {
		q.failed.Store(false)
		q.stopping.Store(false)
		select {
		case <-q.lastWQE:
		default:
		}
	}
	return nil
}

func (q *qp) toKernelAttr(attr hw.QPAttr) hw.QPAttr {
	d := q.device
	attr.Path, attr.Access = d.adaptPath(attr.Port, attr.Path), d.supportedAccess(attr.Access)
	if q.config.Type == hw.UC {
		attr.Access &= hw.RemoteWrite
	}
	if d.isRXE() {
		attr = limitRetriesForRXE(attr)
	}
	return attr
}

// flushAndDrain precedes a reset or destruction, during which a provider discards the QP's
// CQEs. It moves the QP to ERROR and drains its CQs. The driver then reports the remaining
// requests as flushed.
func (q *qp) flushAndDrain() {
	q.stopping.Store(true)
	// Only the device knows which SRQ entries the QP has consumed.
	if q.forceErrorState() && q.queues.SRQ != nil {
		q.waitForLastWQE()
	}
	q.driver.Drain()
}

// forceErrorState moves the QP to ERROR, and reports whether it may have consumed receives.
func (q *qp) forceErrorState() (received bool) {
	err := q.withLock(func() error {
		if received = q.reachedRTR; q.state == hw.StateReset || q.state == hw.StateError {
			return nil
		}
		q.state = hw.StateError
		return q.kernel.Modify(q.state, q.state, q.attr)
	})
	if err = q.device.ignoreIfLost(err); err != nil {
		q.device.logger.Error("flush QP", "qpn", q.num, "error", err)
	}
	return received
}

func (q *qp) waitForLastWQE() {
	limit := lastWQETimeout
	if q.device.isRXE() {
		limit = rxeFlushTime
	}
	select {
	case <-q.lastWQE:
	case <-q.device.lifetime.Done():
	case <-time.After(limit):
	}
}

// handleLastWQE is called when the failed QP can consume no more SRQ entries.
func (q *qp) handleLastWQE() {
	if !q.stopping.Load() {
		q.device.raiseEvent(hw.EventQPLastWQE, uint32(q.num))
	}
	trySignal(q.lastWQE)
}

func (q *qp) raiseFlushEvents() {
	q.queues.SendCQ.raiseIfBacklogged()
	q.queues.RecvCQ.raiseIfBacklogged()
}

func (q *qp) RevokeAccess() error {
	return q.withLock(func() error {
		switch err := q.refreshState(); {
		case err != nil || q.state == hw.StateError || q.config.Type.IsDatagram():
			return err
		case q.state != hw.StateRTS:
			return fmt.Errorf("%w: revoke remote access to QP %#x: its state is %v, expected %v", hw.ErrState, q.num, q.state, hw.StateRTS)
		}
		if err := q.kernel.RevokeAccess(); err != nil {
			return fmt.Errorf("revoke remote access to QP %#x: %w", q.num, err)
		}
		q.attr.Access = 0
		return nil
	})
}
