package roce

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/netdev"
	"github.com/dpeng/dpeng/hw/soft/internal/reftable"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// Tables are the driver's copies of a port's tables. A medium observes changes through
// their Open and Close hooks.
type Tables struct {
	GIDs  reftable.Table[hw.GID]
	PKeys reftable.Table[uint16]
	MACs  reftable.Table[hw.MAC]
	VLANs reftable.Table[hw.VLAN]
}

// newTables returns tables that write each change to the device's copies.
func newTables(p *hca.Port) Tables {
	const size = format.TableSize
	t := Tables{
		GIDs:  reftable.Table[hw.GID]{Name: "GID", Size: size},
		PKeys: reftable.Table[uint16]{Name: "P_Key", Size: size},
		MACs:  reftable.Table[hw.MAC]{Name: "MAC", Size: size},
		VLANs: reftable.Table[hw.VLAN]{Name: "VLAN", Size: format.VLANTableSize},
	}
	t.GIDs.Class = func(gid hw.GID) int { return netdev.AddrClass(wire.AddrOf(gid)) }
	t.GIDs.Commit = func(gids []hw.GID) error { return p.Admin.SetGIDs(p.Num, gids) }
	t.MACs.Commit = func(macs []hw.MAC) error { return p.Admin.SetMACs(p.Num, macs) }
	t.VLANs.Commit = func(vlans []hw.VLAN) error { return p.Admin.SetVLANs(p.Num, vlans) }
	_ = t.PKeys.SetOwned(wire.DefaultPKey) // An empty table cannot be full.
	return t
}

// InterfaceGIDs returns the GIDs of the interface's IP addresses.
func (p *Port) InterfaceGIDs() (gids []hw.GID) {
	for _, prefix := range p.Interface.Addrs {
		gids = append(gids, wire.GIDOf(prefix.Addr()))
	}
	return gids
}

// Register implements [hw.Device].
func (p *Port) Register(entry hw.Entry) (int, error) {
	defer p.publishInfo()
	switch e := entry.(type) {
	case hw.GID:
		if !ibproto.IsMulticast(e) && !wire.AddrOf(e).IsUnspecified() {
			return p.GIDs.Add(e)
		}
	case hw.PKey:
		if ibproto.PKeysMatch(uint16(e), uint16(e)|0x8000) {
			return p.PKeys.Add(uint16(e))
		}
	case hw.MAC:
		if e != (hw.MAC{}) && e[0]&1 == 0 {
			return p.MACs.Add(e)
		}
	case hw.VLAN:
		if e.Valid() {
			return p.VLANs.Add(e)
		}
	}
	return 0, fmt.Errorf("%w: %T %[2]v: expected a unicast GID or MAC, a P_Key of a partition other than 0, or a VLAN from 1 to 4094", hw.ErrInvalid, entry)
}

// Unregister implements [hw.Device].
func (p *Port) Unregister(entry hw.Entry) error {
	defer p.publishInfo()
	switch e := entry.(type) {
	case hw.GID:
		return p.GIDs.Remove(e)
	case hw.PKey:
		return p.PKeys.Remove(uint16(e))
	case hw.MAC:
		return p.MACs.Remove(e)
	case hw.VLAN:
		return p.VLANs.Remove(e)
	}
	return fmt.Errorf("%w: %T is not an entry of any table", hw.ErrInvalid, entry)
}
