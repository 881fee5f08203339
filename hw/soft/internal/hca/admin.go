package hca

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// admin is the device side of [format.Admin].
type admin struct{ *HCA }

func (admin) SupportsChecksums() (bool, error) { return true, nil }

func (a admin) Start(checksums bool) error {
	a.checksums = checksums
	return nil
}

func (a admin) SetPath(qpn hw.QPN, to *format.Address, timeout time.Duration) error {
	q := a.QP(qpn)
	if q == nil || int(to.Port) != q.Attr.Port {
		return fmt.Errorf("%w: port %d has no QP %#x", hw.ErrInvalid, to.Port, qpn)
	}
	if link := a.links[to.Port-1].Info().LinkLayer; to.Ethernet != (link == hw.Ethernet) {
		return fmt.Errorf("%w: the path's link type is not that of port %d, which is %v", hw.ErrInvalid, to.Port, link)
	}
	q.Peer, q.Attr.Path, q.Attr.Timeout = *to, to.Path, timeout
	return nil
}

func (a admin) SetGIDs(port int, gids []hw.GID) error {
	return a.setTable(port, func(t *Tables) { t.GIDs = replaceTable(t.GIDs, gids) })
}

func (a admin) SetMACs(port int, macs []hw.MAC) error {
	return a.setTable(port, func(t *Tables) { t.MACs = replaceTable(t.MACs, macs) })
}

func (a admin) SetVLANs(port int, vlans []hw.VLAN) error {
	return a.setTable(port, func(t *Tables) { t.VLANs = replaceTable(t.VLANs, vlans) })
}

func (a admin) setTable(port int, set func(*Tables)) error {
	if port < 1 || port > len(a.ports) {
		return fmt.Errorf("%w: the device has no port %d", hw.ErrInvalid, port)
	}
	set(&a.ports[port-1].Loaded)
	return nil
}

// replaceTable returns a copy of values that is at least as long as old, so that every
// valid index stays in range.
func replaceTable[T any](old, values []T) []T {
	table := make([]T, max(len(old), len(values)))
	copy(table, values)
	return table
}
