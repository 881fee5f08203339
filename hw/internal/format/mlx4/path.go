package mlx4

import (
	"fmt"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A path is the primary path of a QP's context (mlx4_qp_path in Linux).
type path struct {
	flags      uint8 // pathTagged
	_          [4]byte
	grh        uint8 // GRH<<7 | source path bits
	dlid       format.BE16
	ackTimeout uint8 // code<<3 | pathEthernet
	gidIndex   uint8
	_          uint8
	hopLimit   uint8
	flow       format.BE32
	dgid       hw.GID
	schedule   uint8 // scheduleDefault | (port-1)<<6 | SL<<2, or priority<<3
	vlanSlot   uint8
	force      uint8 // forcePriority | forceVLAN
	_          [3]byte
	dmac       hw.MAC
}

const (
	pathSize        = 44
	pathTagged      = 1 << 6
	pathEthernet    = 1 << 0
	scheduleDefault = 0x83

	// These bits force frames to use the path's priority and VLAN.
	forcePriority = 1 << 6
	forceVLAN     = 1 << 3
)

// put encodes to and the ACK timeout. vlans is the VLAN table of to.Port.
func (p *path) put(to *format.Address, timeout time.Duration, vlans []hw.VLAN) error {
	p.dlid.Set(uint16(to.DLID))
	p.ackTimeout, p.schedule = ibproto.EncodeTimeout(timeout)<<3, scheduleDefault|(to.Port-1)<<6
	if to.Global {
		p.grh, p.gidIndex, p.hopLimit, p.dgid = format.VectorGRH, to.GIDIndex, to.HopLimit, to.DGID
		p.flow.Set(format.EncodeFlow(&to.Path))
	}
	if !to.Ethernet {
		p.schedule |= to.SL << 2
		return nil
	}
	p.ackTimeout |= pathEthernet
	p.schedule |= toPriority(to.SL) << 3
	if p.dmac, p.vlanSlot, p.force = to.DMAC, slotNoVLAN, forcePriority; to.VLAN.Tagged {
		index := slices.Index(vlans, hw.VLAN(to.VLAN.ID))
		if index < 0 || to.VLAN.ID == 0 { // Zero is a free slot.
			return fmt.Errorf("%w: VLAN %d is not in the table of port %d", hw.ErrInvalid, to.VLAN.ID, to.Port)
		}
		p.flags, p.vlanSlot, p.force = pathTagged, uint8(firstVLANSlot+index), forcePriority|forceVLAN
	}
	return nil
}

func (p *path) port() int { return int(p.schedule>>6&1) + 1 }

// read is the inverse of put.
func (p *path) read(vlans []hw.VLAN) (to format.Address, timeout time.Duration, err error) {
	to.Port, to.DLID, to.SL = uint8(p.port()), hw.LID(p.dlid.Get()), p.schedule>>2&0xf
	if p.grh&format.VectorGRH != 0 {
		to.Global, to.GIDIndex, to.HopLimit, to.DGID = true, p.gidIndex, p.hopLimit, p.dgid
		format.DecodeFlow(&to.Path, p.flow.Get())
	}
	if p.ackTimeout&pathEthernet != 0 {
		to.Ethernet, to.SL, to.DMAC = true, to.SL>>1, p.dmac
	}
	if p.flags&pathTagged != 0 {
		index := int(p.vlanSlot) - firstVLANSlot
		if index < 0 || index >= len(vlans) || vlans[index] == 0 {
			return to, 0, fmt.Errorf("%w: path refers to VLAN table slot %d, which is empty", hw.ErrInvalid, p.vlanSlot)
		}
		to.VLAN = wire.VLAN{Tagged: true, ID: uint16(vlans[index]), Priority: to.SL}
	}
	return to, ibproto.DecodeTimeout(p.ackTimeout >> 3), nil
}
