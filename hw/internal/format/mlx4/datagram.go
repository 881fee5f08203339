package mlx4

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
)

const destUnits = len(format.AV{})

// A datagram is an mlx4_wqe_datagram_seg. On Ethernet, the top three bits of the vector's
// service level hold the priority.
type datagram struct {
	format.Vector
	vlan format.BE16 // priority<<13 | ID
	mac  hw.MAC
}

const (
	portTagged = 1 << 29 // in Vector.PortPD
	// untagged is the vlan value for no tag, because 0 means VLAN 0.
	untagged = 0xffff
)

// EncodeAV encodes an InfiniBand or Ethernet address. An Ethernet vector keeps the DLID,
// which a udp port reads and hardware ignores.
func (Format) EncodeAV(to *format.Address) (av format.AV, err error) {
	d := format.ViewAV[datagram](&av)
	if !to.Ethernet {
		d.Put(to, to.SL)
		return av, nil
	}
	d.Put(to, toPriority(to.SL)<<1)
	d.vlan, d.mac = untagged, to.DMAC
	if to.VLAN.Tagged {
		d.PortPD.Set(d.PortPD.Get() | portTagged)
		d.vlan.Set(to.VLAN.TCI())
	}
	return av, nil
}

func toPriority(sl uint8) uint8 { return sl & 7 }

func putDest(av *format.AV, dest *hw.Dest) {
	*av = *format.VectorOf(dest)
	format.ViewAV[datagram](av).SetDestination(dest)
}

func readDest(av *format.AV, link hw.LinkLayer, dest *format.Dest) {
	d := format.ViewAV[datagram](av)
	if d.Read(dest); link != hw.Ethernet {
		return
	}
	dest.Ethernet, dest.SL, dest.DMAC = true, dest.SL>>1, d.mac
	if d.PortPD.Get()&portTagged != 0 {
		dest.VLAN = wire.VLANOf(d.vlan.Get())
	}
}
