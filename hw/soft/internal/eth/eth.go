// Package eth carries RoCEv1 over a packet socket, which requires CAP_NET_RAW.
//
// The transport writes packets into complete Ethernet frames, which are sent in batches
// (send.go). Frames that are addressed to the port itself go to a loopback queue. Received
// frames are filtered by VLAN, MAC and GID (receive.go). The HCA's lock guards all state.
//
// A port uses its interface's MAC, so two ports on one interface cannot reach each other.
// Give each a macvlan interface.
package eth

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/netdev"
	"github.com/dpeng/dpeng/hw/soft/internal/roce"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Medium is a packet socket on one interface.
type Medium struct {
	*roce.Port
	fd         sock.FD // -1 if closed
	generation int     // Interface.Generation that fd is bound to
	presence   presence
	vlan       hw.VLAN // of transmitted frames; 0 for untagged
	groups     map[hw.GID]bool
	neighbors  map[hw.GID]*hw.MAC
	out        sender
	in         receiver
	loopback   loopbackQueue
}

var _ transport.Medium = (*Medium)(nil)

// Open returns the medium that IFACE[:VLAN] names, in the calling thread's
// network namespace.
func Open(port *hca.Port, arg string) (*Medium, error) {
	iface, vlan, err := parseName(arg)
	if err != nil {
		return nil, err
	}
	base, err := roce.NewPort(port, wire.RoCEv1)
	if err != nil {
		return nil, err
	}
	m := &Medium{
		Port: base, fd: -1, presence: presence{fd: -1}, vlan: vlan, out: newSender(), in: newReceiver(),
		groups: map[hw.GID]bool{}, neighbors: map[hw.GID]*hw.MAC{},
	}
	m.MACs.Open, m.MACs.Close = m.openMAC, m.closeMAC
	m.VLANs.Open, m.VLANs.Close = m.openVLAN, m.closeVLAN
	if err = m.bindInitial(iface); err == nil {
		err = m.Start(netdev.Selector{Name: m.Interface.Name}, m.syncInterface)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func parseName(s string) (iface string, vlan hw.VLAN, err error) {
	iface, tag, tagged := strings.Cut(s, ":")
	id, err := strconv.ParseUint(tag, 10, 16)
	switch {
	case iface == "":
		return "", 0, fmt.Errorf("%w: name an interface: eth:IFACE or eth:IFACE:VLAN", hw.ErrNoDevice)
	case tagged && (err != nil || !hw.VLAN(id).Valid()):
		return "", 0, fmt.Errorf("%w: VLAN %q: use one from 1 to 4094, or omit it for untagged frames", hw.ErrInvalid, tag)
	}
	return iface, hw.VLAN(id), nil
}

// bindInitial finds the interface, opens the socket and fills the tables.
func (m *Medium) bindInitial(iface string) (err error) {
	if m.Interface, err = m.Host.InterfaceByName(iface); err != nil {
		return err
	}
	if err = m.attachSocket(); err == nil && m.vlan != 0 {
		err = m.VLANs.SetOwned(m.vlan)
	}
	if err != nil {
		return err
	}
	return m.syncTables()
}

// attachSocket replaces m.fd with a socket on m.Interface, and adds the registered MACs,
// VLANs and groups to that interface's receive filter.
func (m *Medium) attachSocket() error {
	if m.fd >= 0 {
		m.Sockets.Remove(m.fd)
		m.fd = -1
	}
	if !m.Interface.Ethernet {
		return fmt.Errorf("%w: %s is not an Ethernet interface: use udp:%[2]s", hw.ErrNoDevice, m.Interface.Name)
	}
	var fd sock.FD
	err := m.Host.Do(func() (err error) {
		fd, err = openSocket(m.Interface.Index)
		return err
	})
	if err == nil {
		err = m.Sockets.Add(fd, m.in.messages, m.receiveFrame, nil)
	}
	if err != nil {
		return err
	}
	m.fd, m.BufferSize = fd, fd.ReceiveBufferSize()
	for _, mac := range m.MACs.Values() {
		if mac != (hw.MAC{}) && mac != m.Interface.MAC {
			err = cmp.Or(err, m.changeMembership(unix.PACKET_ADD_MEMBERSHIP, mac))
		}
	}
	for _, vlan := range m.VLANs.Values() {
		if vlan != 0 {
			err = cmp.Or(err, m.openVLAN(vlan))
		}
	}
	for group := range m.groups {
		err = cmp.Or(err, m.Join(group))
	}
	if err == nil {
		m.generation = m.Interface.Generation
	}
	return err
}

// syncInterface updates the socket and the tables after a change of m.Interface.
func (m *Medium) syncInterface() (pending bool, err error) {
	if m.generation != m.Interface.Generation && !m.Interface.Deleted {
		err = m.attachSocket()
	}
	return false, cmp.Or(err, m.syncTables())
}

// syncTables updates the tables from m.Interface. Its MAC and that MAC's GID get index 0.
func (m *Medium) syncTables() error {
	mac := m.Interface.MAC
	m.presence.announce(m.Host, mac)
	return cmp.Or(m.MACs.SetOwned(mac), m.syncGIDs(), m.MACs.MoveToFront(mac), m.GIDs.MoveToFront(ibproto.LinkLocalGID(mac)))
}

// syncGIDs sets the port's own GIDs: extra, and one for each MAC and each IP address.
func (m *Medium) syncGIDs(extra ...hw.GID) error {
	for _, mac := range m.MACs.Values() {
		if mac != (hw.MAC{}) {
			extra = append(extra, ibproto.LinkLocalGID(mac))
		}
	}
	return m.GIDs.SetOwned(slices.Concat(extra, m.InterfaceGIDs())...)
}

// openMAC starts receiving on mac, and on the link-local GID that is derived from it.
func (m *Medium) openMAC(mac hw.MAC) error {
	gid := ibproto.LinkLocalGID(mac)
	if err := m.syncGIDs(gid); m.GIDs.Index(gid) < 0 {
		return err
	}
	if mac == m.Interface.MAC {
		return nil
	}
	err := m.changeMembership(unix.PACKET_ADD_MEMBERSHIP, mac)
	if err != nil {
		m.closeMAC(mac)
	}
	return err
}

func (m *Medium) closeMAC(mac hw.MAC) {
	// The MAC is removed despite errors: the interface may have been deleted, or have more
	// addresses than the GID table has entries.
	_ = m.changeMembership(unix.PACKET_DROP_MEMBERSHIP, mac)
	_ = m.syncGIDs()
}

// openVLAN enables promiscuous mode. Most adapters drop the frames of a VLAN for which the
// kernel has no interface, and a packet socket cannot change that filter otherwise.
func (m *Medium) openVLAN(hw.VLAN) error { return m.changePromiscuity(unix.PACKET_ADD_MEMBERSHIP) }

func (m *Medium) closeVLAN(hw.VLAN) {
	_ = m.changePromiscuity(unix.PACKET_DROP_MEMBERSHIP) // The kernel counts references. The interface may have been deleted.
}

// Join implements [transport.Medium].
func (m *Medium) Join(group hw.GID) error {
	mac, _ := ibproto.MACOf(group)
	err := m.changeMembership(unix.PACKET_ADD_MEMBERSHIP, mac)
	if err == nil {
		m.groups[group] = true
	}
	return err
}

// Leave implements [transport.Medium].
func (m *Medium) Leave(group hw.GID) {
	mac, _ := ibproto.MACOf(group)
	_ = m.changeMembership(unix.PACKET_DROP_MEMBERSHIP, mac) // The kernel counts references, so groups may share a MAC.
	delete(m.groups, group)
}

// OwnsAddresses implements [transport.Medium].
func (m *Medium) OwnsAddresses() bool { return m.presence.isExclusive(m.Now()) }

// Close implements [transport.Medium].
func (m *Medium) Close() {
	m.Port.Close()
	m.presence.close()
}

// Sleep implements [transport.Medium].
func (m *Medium) Sleep() bool { return m.loopback.empty() && m.Sockets.Sleep() }
