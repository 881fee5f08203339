//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/wire"
)

func (q *qp) Join(group hw.GID) error {
	return q.withLock(func() error {
		if err := cmp.Or(q.device.err(), driver.CheckJoin(q.config.Type, &q.attr, group)); err != nil || q.groups[group] != nil {
			return err
		}
		membership, err := q.device.joinIPGroup(q.attr.Port, wire.AddrOf(group))
		if err != nil {
			return fmt.Errorf("join %v: %w", group, err)
		}
		if err := q.kernel.Attach(group); err != nil {
			return errors.Join(fmt.Errorf("join %v: %w", group, err), membership.Close())
		}
		if q.groups == nil {
			q.groups = map[hw.GID]io.Closer{}
		}
		q.groups[group] = membership
		return nil
	})
}

// joinIPGroup opens a multicast socket, so that the kernel announces the membership by IGMP or
// MLD.
func (d *device) joinIPGroup(port int, group netip.Addr) (io.Closer, error) {
	p, err := d.PortInfo(port)
	if err != nil {
		return nil, err
	}
	if p.LinkLayer != hw.Ethernet {
		return nil, fmt.Errorf("%w: port %d is InfiniBand, where joining a multicast group requires the subnet administrator, which is not supported", hw.ErrInvalid, port)
	}
	gidIndex, err := p.ChooseGID(group)
	if err != nil {
		return nil, err
	}
	iface, err := net.InterfaceByName(d.sysfs.Interface(port, gidIndex))
	if err != nil {
		return nil, err
	}
	return net.ListenMulticastUDP("udp", iface, net.UDPAddrFromAddrPort(netip.AddrPortFrom(group, 0)))
}

func (q *qp) Leave(group hw.GID) error { return q.withLock(func() error { return q.leave(group) }) }

func (q *qp) leave(group hw.GID) error {
	membership := q.groups[group]
	if membership == nil {
		return fmt.Errorf("%w: the QP has not joined %v", hw.ErrInvalid, group)
	}
	delete(q.groups, group)
	return errors.Join(q.device.ignoreIfLost(q.kernel.Detach(group)), membership.Close())
}

func (q *qp) leaveAll() (err error) {
	for group := range q.groups {
		err = errors.Join(err, q.leave(group))
	}
	return err
}
