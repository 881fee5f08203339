package transport

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

// Join implements [hca.MulticastLink].
func (p *Port) Join(qp *hca.QP, group hw.GID) error {
	if len(p.groups[group]) == 0 {
		if err := p.medium.Join(group); err != nil {
			return err
		}
	}
	p.groups[group] = append(p.groups[group], qp)
	return nil
}

// Leave implements [hca.MulticastLink].
func (p *Port) Leave(qp *hca.QP, group hw.GID) {
	p.groups[group] = slices.DeleteFunc(p.groups[group], func(member *hca.QP) bool { return member == qp })
	if len(p.groups[group]) == 0 {
		delete(p.groups, group)
		p.medium.Leave(group)
	}
}

// receiveMulticast delivers packet to each QP that has joined its DGID.
func (p *Port) receiveMulticast(packet *Packet, payload []byte) {
	members := p.groups[packet.GRH.DGID]
	if len(members) == 0 || p.in.DestQPN != hw.MulticastQPN {
		p.hca.Counters.NoQP++
		return
	}
	for _, qp := range members {
		if c := p.connOf(qp); c != nil {
			c.receive(packet, &p.in, payload)
		}
	}
}
