// Package udp carries RoCEv2 over ordinary UDP sockets, without privilege.
//
// The transport writes packets into a send buffer, where consecutive packets of one size
// form a batch for segmentation offload (send.go). Received datagrams are split into
// packets, and ICMP errors are passed to the transport (receive.go). The HCA's lock guards
// all state.
//
// The ICRC covers the IPv4 ID, which a UDP socket can neither set nor read. But an
// unconnected socket that forbids fragmentation sends ID 0, and numbers the segments
// of one offloaded send 0, 1, 2 and so on. A receiver solves the ICRC for the ID.
package udp

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/netdev"
	"github.com/dpeng/dpeng/hw/soft/internal/roce"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Medium has a UDP socket for each GID of a port, and for each joined group.
type Medium struct {
	*roce.Port
	addr      netip.Addr // the port's only address; invalid if it uses all of the interface's
	endpoints map[hw.GID]*endpoint
	egresses  egressCache
	syncCount uint64 // changes of the interface and of endpoints: see routeVersion
	syncing   bool   // syncInterface is running
	out       sender
	in        receiver
	frame     []byte // scratch buffer for Capture
}

var _ transport.Medium = (*Medium)(nil)

// Open returns the medium that [ADDR|IFACE][:PORT] names, in the calling thread's
// network namespace.
func Open(port *hca.Port, arg string) (*Medium, error) {
	n, err := parseName(arg)
	if err != nil {
		return nil, err
	}
	base, err := roce.NewPort(port, wire.RoCEv2)
	if err != nil {
		return nil, err
	}
	m := &Medium{Port: base, endpoints: map[hw.GID]*endpoint{}, out: newSender(), in: newReceiver()}
	m.egresses.policies = map[[2]hw.GID]egressPolicy{}
	m.GIDs.Open, m.GIDs.Close = m.addEndpoint, m.removeEndpoint
	m.MACs.Open = func(hw.MAC) error { return errLinkLayer }
	m.VLANs.Open = func(hw.VLAN) error { return errLinkLayer }
	if err = m.bindInitial(n); err == nil {
		err = m.Start(m.selectorFor(n), m.syncInterface)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

var errLinkLayer = fmt.Errorf("%w: a udp port leaves MACs and VLANs to the kernel: open it on a VLAN or macvlan interface, or use eth", hw.ErrInvalid)

// maxBindAttempts bounds the search for a free loopback address or a free port.
const maxBindAttempts = 4096

// bindInitial finds the interface of n, and binds the port's first sockets.
func (m *Medium) bindInitial(n portName) (err error) {
	anyAddr := n.iface == "" && !n.addr.IsValid()
	if anyAddr {
		n.addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if m.addr = n.addr.WithZone(""); n.iface != "" {
		m.Interface, err = m.Host.InterfaceByName(n.iface)
	} else {
		m.Interface, err = m.Host.InterfaceByAddr(n.addr)
	}
	if err != nil {
		return err
	}
	for range maxBindAttempts {
		if m.LID = hw.LID(n.port); n.port == 0 {
			m.LID = 0x8000 + rand.N[hw.LID](minForeignPort-0x8000) // An ephemeral port could be minForeignPort or above.
		}
		if err = m.syncTables(); !errors.Is(err, unix.EADDRINUSE) || n.port != 0 && !anyAddr {
			break
		}
		if err := m.GIDs.SetOwned(); err != nil {
			return err
		}
		if n.port != 0 {
			m.addr = m.addr.Next()
		}
	}
	if anyAddr && n.port != 0 && errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("bind port %d: %w: a socket is bound to it on every address, such as Soft-RoCE: use any free port with udp::0", n.port, unix.EADDRINUSE)
	}
	return err
}

// syncTables sets the port's own GIDs, and so its sockets, from m.Interface.
func (m *Medium) syncTables() error {
	switch {
	case !m.addr.IsValid():
		return m.GIDs.SetOwned(m.InterfaceGIDs()...)
	case m.Interface.Has(m.addr):
		return m.GIDs.SetOwned(wire.GIDOf(m.addr))
	default:
		return m.GIDs.SetOwned()
	}
}

// selectorFor returns the selector of the interface that bindInitial has found for n.
func (m *Medium) selectorFor(n portName) netdev.Selector {
	if n.iface != "" || n.addr.Zone() != "" {
		return netdev.Selector{Name: m.Interface.Name, Addr: m.addr}
	}
	return netdev.Selector{Addr: m.addr}
}

// syncInterface updates the GIDs and the endpoints after a change of m.Interface. pending
// is set while an endpoint waits for removedEndpointTimeout.
func (m *Medium) syncInterface() (pending bool, err error) {
	m.syncCount++
	m.syncing = true
	errs := []error{m.syncTables()}
	m.syncing = false
	for _, gid := range slices.SortedFunc(maps.Keys(m.endpoints), func(a, b hw.GID) int { return bytes.Compare(a[:], b[:]) }) {
		switch e := m.endpoints[gid]; {
		case e.removedAt == 0 && !m.Interface.Deleted:
			errs = append(errs, m.attachEndpoint(e))
		case e.removedAt == 0 || m.addr.IsValid():
		case m.Now()-e.removedAt < removedEndpointTimeout:
			pending = true
		default:
			m.deleteEndpoint(e)
		}
	}
	return pending, errors.Join(errs...)
}

// OwnsAddresses implements [transport.Medium].
func (m *Medium) OwnsAddresses() bool { return true }

// Join implements [transport.Medium].
func (m *Medium) Join(group hw.GID) error { return m.addEndpoint(group) }

// Leave implements [transport.Medium].
func (m *Medium) Leave(group hw.GID) { m.removeEndpoint(group) }

// Sleep implements [transport.Medium].
func (m *Medium) Sleep() bool { return m.Sockets.Sleep() }

// capturePacket passes packet to Capture as an Ethernet frame. A UDP socket does not see
// the MACs, so they are zero.
func (m *Medium) capturePacket(e *wire.Envelope, packet []byte) {
	var head [wire.MaxEnvelopeSize]byte
	if n, err := e.Put(head[:], len(packet)); err == nil {
		m.frame = append(append(m.frame[:0], head[:n]...), packet...)
		m.Capture(hw.Ethernet, m.frame)
	}
}
