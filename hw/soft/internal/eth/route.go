package eth

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

type route struct {
	medium   *Medium
	to       *hw.MAC // shared by the routes to one neighbour: see resolveMAC
	flow     icrc.Flow
	envelope wire.Envelope
}

// Route implements [transport.Medium].
func (m *Medium) Route(to *format.Address) (transport.Route, error) {
	e, err := m.NewEnvelope(to.Path)
	if err != nil {
		return nil, err
	}
	mac := new(to.DMAC)
	if !to.Ethernet {
		if mac, err = m.resolveMAC(to.DGID); err != nil {
			return nil, err
		}
		if to.Ethernet, to.DMAC = true, *mac; m.vlan != 0 {
			to.VLAN = wire.VLAN{Tagged: true, ID: uint16(m.vlan), Priority: to.SL & 7}
		}
	}
	e.Ethernet.VLAN = to.VLAN
	return &route{medium: m, to: mac, flow: wireutil.NewFlow(&e), envelope: e}, nil
}

// maxNeighbors bounds the size of Medium.neighbors. A route to an evicted neighbour keeps
// its last MAC.
const maxNeighbors = 4096

// resolveMAC returns the destination MAC for gid. A lookup in the kernel's neighbour table
// also updates the existing routes to gid.
func (m *Medium) resolveMAC(gid hw.GID) (*hw.MAC, error) {
	if m.GIDs.Index(gid) >= 0 {
		return &m.Interface.MAC, nil
	}
	if mac, ok := ibproto.MACOf(gid); ok {
		return &mac, nil
	}
	addr := wire.AddrOf(gid)
	mac, known, err := m.Host.LookupNeighbor(m.Interface.Index, addr)
	if err != nil {
		return nil, err
	}
	if !known {
		return nil, fmt.Errorf("%w: %v is not made from a MAC, and %s has no such neighbour: use the peer's GID 0, or ping the address first; RoCEv1 crosses no router",
			hw.ErrUnreachable, addr, m.Interface.Name)
	}
	if m.neighbors[gid] == nil {
		if len(m.neighbors) == maxNeighbors {
			clear(m.neighbors)
		}
		m.neighbors[gid] = new(hw.MAC)
	}
	*m.neighbors[gid] = mac
	return m.neighbors[gid], nil
}
