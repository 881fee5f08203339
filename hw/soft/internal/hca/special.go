package hca

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// LookupQP returns the QP that receives this port's packets for num, or nil.
func (p *Port) LookupQP(num hw.QPN) *QP {
	if num <= hw.GSIQPN {
		return p.special[num]
	}
	if q := p.QP(num); q != nil && !q.Kind.IsSpecial() {
		return q
	}
	return nil
}

// WireNum returns the QP's number in packets: 0 or 1 for a special QP, otherwise Num.
func (q *QP) WireNum() hw.QPN {
	switch q.Kind {
	case hw.SMI:
		return hw.SMIQPN
	case hw.GSI:
		return hw.GSIQPN
	default:
		return q.Num
	}
}

// bindSpecialQP makes q the QP0 or QP1 of port.
func (q *QP) bindSpecialQP(port *Port, link Link) error {
	switch holder := port.special[q.WireNum()]; {
	case q.Kind == hw.SMI && link.Info().LinkLayer != hw.InfiniBand:
		return fmt.Errorf("%w: port %d is Ethernet, which has no QP0", hw.ErrInvalid, port.Num)
	case holder != nil && holder != q:
		return fmt.Errorf("%w: port %d has its %v QP already", hw.ErrBusy, port.Num, q.Kind)
	}
	q.unbindSpecialQP()
	port.special[q.WireNum()] = q
	return nil
}

func (q *QP) unbindSpecialQP() {
	if q.Kind.IsSpecial() && q.Attr.Port != 0 {
		q.hca.ports[q.Attr.Port-1].special[q.WireNum()] = nil
	}
}

// AcceptsDatagram reports whether the UD QP q accepts a datagram with qkey from the QP from, and
// counts a dropped one. QP0 has no Q_Key, and communicates only with QP0.
func (p *Port) AcceptsDatagram(q *QP, from hw.QPN, qkey uint32) bool {
	switch smi := q.Kind == hw.SMI; {
	case smi != (from == hw.SMIQPN):
		p.Counters.NoQP++
	case !smi && qkey != q.Attr.QKey:
		p.Counters.BadQKey++
	default:
		return true
	}
	return false
}
