package hca

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
)

// Modify implements [hw.QP].
func (q *QP) Modify(to hw.State, attr hw.QPAttr) error {
	from := q.State
	transition := driver.Transition{Type: q.Type, From: from, To: to, Ports: ports{q.hca}, MaxRDAtomic: Limits.MaxRDAtomic}
	next, err := transition.Apply(q.Attr, attr)
	switch {
	case err != nil:
	case to == hw.StateReset:
		q.reset()
		q.cause = nil
	case to == hw.StateError:
		q.fail()
	case to == hw.StateInit:
		err = q.toInit(next)
	case from == hw.StateInit || from == hw.StateRTR:
		err = q.connect(next, to == hw.StateRTR)
	case from == hw.StateSQE:
		q.flushSends()
		q.cause = nil
	}
	if err != nil {
		return fmt.Errorf("move QP to %v: %w", to, err)
	}
	q.State = to
	if to == hw.StateSQD && from != to {
		q.draining = true
		q.checkDrained()
	}
	q.processQueues()
	return nil
}

// ports implements [driver.Ports].
type ports struct{ *HCA }

func (p ports) PortInfo(port int) (hw.PortInfo, error) {
	link, err := p.Link(port)
	if err != nil {
		return hw.PortInfo{}, err
	}
	return link.Info(), nil
}

func (p ports) CheckPath(port int, path hw.Path) error {
	_, err := p.Resolve(port, path)
	return err
}

func (q *QP) toInit(next hw.QPAttr) error {
	if len(q.groups) > 0 && next.Port != q.Attr.Port {
		return fmt.Errorf("%w: leave the QP's multicast groups before changing its port", hw.ErrBusy)
	}
	if q.Kind.IsSpecial() {
		if err := q.bindSpecialQP(q.hca.ports[next.Port-1], q.hca.links[next.Port-1]); err != nil {
			return err
		}
		next.QKey = hw.GSIQKey
	}
	q.Attr = next
	return nil
}

// connect applies the attributes of the transition to RTR, which starts the transport, or
// to RTS. The path and timeout are stored as the device decodes them from its firmware
// command.
func (q *QP) connect(next hw.QPAttr, start bool) (err error) {
	h, link := q.hca, q.hca.links[next.Port-1]
	oldAttr, oldPeer := q.Attr, q.Peer
	if q.Attr = next; q.Type != hw.UD {
		peer := q.Peer
		if start {
			peer, err = h.Resolve(next.Port, next.Path)
		}
		if err == nil {
			err = h.Admin.SetPath(q.Num, &peer, next.Timeout)
		}
	}
	if err == nil && start {
		var transport Transport
		if transport, err = link.Attach(q); err == nil {
			q.Transport, q.portMTU = transport, link.Info().MTU
		}
	}
	if err != nil {
		q.Attr, q.Peer = oldAttr, oldPeer
	}
	return err
}

// fail moves the QP to ERROR and flushes it.
func (q *QP) fail() {
	if q.State == hw.StateError {
		return
	}
	q.detach()
	q.State = hw.StateError
	q.failed.Store(true)
	q.processQueues()
	if q.SRQ != nil {
		q.hca.RaiseEvent(hw.EventQPLastWQE, uint32(q.Num))
	}
}

// reset moves the QP to RESET. Unlike hardware it flushes the QP, so that every request
// completes.
func (q *QP) reset() {
	if q.State != hw.StateReset {
		q.detach()
		q.flushSends()
		q.flushRecvs()
	}
	q.leaveAll()
	q.unbindSpecialQP()
	q.State, q.Attr = hw.StateReset, hw.QPAttr{}
	q.failed.Store(false)
}

func (q *QP) detach() {
	if transport := q.Transport; transport != nil {
		q.Transport = nil
		transport.Detach()
	}
}
