package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// An endpoint is the socket of one GID or one multicast group.
type endpoint struct {
	fd      sock.FD // -1 if closed
	local   netip.AddrPort
	gid     hw.GID
	sources sourceCache

	// boundFD is a second socket with the same address that is bound to the interface, or
	// -1: see egressBoundSocket. fd still receives what arrives on other interfaces.
	boundFD           sock.FD
	boundSocketFailed bool

	generation int           // Interface.Generation that the sockets are configured for
	removedAt  time.Duration // when the interface lost the address, or 0: see removeEndpoint
	egressMTU  int           // from the kernel's last EMSGSIZE, or 0
}

// ipv6FlowInfo is IPV6_FLOWINFO: the traffic class and the flow label together.
const ipv6FlowInfo = 11

// PMTUDISC_PROBE forbids fragmentation but ignores the kernel's path MTU cache, which a
// forged ICMP message can lower. The transport validates those messages itself.
var (
	ipv4Options = []sock.Option{
		{Level: unix.SOL_IP, Name: unix.IP_MTU_DISCOVER, Value: unix.IP_PMTUDISC_PROBE},
		{Level: unix.SOL_IP, Name: unix.IP_RECVERR, Value: 1},
		{Level: unix.SOL_IP, Name: unix.IP_TTL, Value: hw.DefaultHopLimit},
		{Level: unix.SOL_IP, Name: unix.IP_MULTICAST_TTL, Value: hw.DefaultHopLimit},
		{Level: unix.SOL_IP, Name: unix.IP_MULTICAST_ALL, Value: 0},
		{Level: unix.SOL_IP, Name: unix.IP_RECVTTL, Value: 1},
		{Level: unix.SOL_IP, Name: unix.IP_RECVTOS, Value: 1},
	}
	ipv6Options = []sock.Option{
		{Level: unix.SOL_IPV6, Name: unix.IPV6_MTU_DISCOVER, Value: unix.IPV6_PMTUDISC_PROBE},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_DONTFRAG, Value: 1},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_RECVERR, Value: 1},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_UNICAST_HOPS, Value: hw.DefaultHopLimit},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_MULTICAST_HOPS, Value: hw.DefaultHopLimit},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_AUTOFLOWLABEL, Value: 0},
		{Level: unix.SOL_IPV6, Name: unix.IPV6_RECVHOPLIMIT, Value: 1},
		{Level: unix.SOL_IPV6, Name: ipv6FlowInfo, Value: 1},
		{Level: unix.SOL_UDP, Name: unix.UDP_NO_CHECK6_RX, Value: 1}, // Other stacks send no checksum.
	}
)

// addEndpoint opens the endpoint of gid, or reactivates the one that removeEndpoint kept.
func (m *Medium) addEndpoint(gid hw.GID) error {
	e := m.endpoints[gid]
	if e != nil && !m.syncing { // Register must fail if the host no longer has the address.
		m.deleteEndpoint(e)
		e = nil
	}
	if e == nil {
		e = &endpoint{fd: -1, boundFD: -1, local: netip.AddrPortFrom(wire.AddrOf(gid), uint16(m.LID)), gid: gid}
		if ibproto.IsMulticast(gid) {
			e.local = netip.AddrPortFrom(e.local.Addr(), wire.UDPPort)
		}
	}
	if err := m.attachEndpoint(e); err != nil {
		return err
	}
	m.endpoints[gid], e.removedAt = e, 0
	m.syncCount++
	return nil
}

// removedEndpointTimeout is how long the socket of a lost address stays open on a port
// that was opened by interface name.
const removedEndpointTimeout = 30 * time.Second

// removeEndpoint closes the endpoint of gid, unless the interface has just lost that
// address. If such an address returned before its socket did, the kernel would reply to
// peers with ICMP port unreachable, and they would fail their QPs.
func (m *Medium) removeEndpoint(gid hw.GID) {
	switch e := m.endpoints[gid]; {
	case e == nil:
	case m.syncing:
		e.removedAt = m.Now()
	default:
		m.deleteEndpoint(e)
	}
}

func (m *Medium) deleteEndpoint(e *endpoint) {
	m.closeSocket(&e.boundFD)
	m.closeSocket(&e.fd)
	delete(m.endpoints, e.gid)
}

func (m *Medium) closeSocket(fd *sock.FD) {
	if *fd >= 0 {
		m.Sockets.Remove(*fd)
		*fd = -1
	}
}

// attachEndpoint opens e.fd, or reconfigures it if the interface has been replaced.
func (m *Medium) attachEndpoint(e *endpoint) (err error) {
	if e.fd >= 0 && e.generation == m.Interface.Generation {
		return nil
	}
	m.closeSocket(&e.boundFD)
	// A group's or a link-local address's socket stays bound to the old interface.
	if addr := e.local.Addr(); addr.IsMulticast() || addr.Is6() && addr.IsLinkLocalUnicast() {
		m.closeSocket(&e.fd)
	}
	if e.fd >= 0 {
		err = e.selectInterface(e.fd, m.Interface.Index)
	} else {
		e.fd, err = m.openSocket(e, func(fd sock.FD) error {
			if err := e.selectInterface(fd, m.Interface.Index); err != nil {
				return err
			}
			return fd.Bind(sock.AddrOf(e.local, m.Interface.Index))
		})
	}
	if err == nil {
		e.generation, e.boundSocketFailed = m.Interface.Generation, false
	}
	return err
}

// openSocket returns a socket that bind has bound, and that receives for e. It returns -1
// with an error.
func (m *Medium) openSocket(e *endpoint, bind func(sock.FD) error) (fd sock.FD, err error) {
	family, options := unix.AF_INET6, ipv6Options
	if e.local.Addr().Is4() {
		family, options = unix.AF_INET, ipv4Options
	}
	err = m.Host.Do(func() (err error) {
		fd, err = sock.Open(family, unix.SOCK_DGRAM, options...)
		return err
	})
	if err != nil {
		return -1, err
	}
	if err := bind(fd); err != nil {
		fd.Close()
		return -1, explainBindError(e.local, err)
	}
	// Before Linux 5.0 there is no offload, and each datagram is one packet.
	if fd.SetOption(sock.Option{Level: unix.SOL_UDP, Name: unix.UDP_GRO, Value: 1}) != nil {
		m.out.segmentLimit = 1
	}
	err = m.Sockets.Add(fd, m.in.messages,
		func(data []byte, from *sock.Addr, control sock.Control) { m.receiveDatagram(e, data, from, control) },
		func(data []byte, to *sock.Addr, control sock.Control) { m.receiveError(e, data, to, control) })
	if err != nil {
		return -1, err
	}
	m.BufferSize = fd.ReceiveBufferSize()
	return fd, nil
}

// selectInterface restricts the multicast traffic of fd to one interface.
func (e *endpoint) selectInterface(fd sock.FD, ifindex int) error {
	switch addr := e.local.Addr(); {
	case addr.IsMulticast():
		return joinGroup(int(fd), addr, ifindex)
	case addr.Is4():
		return unix.SetsockoptIPMreqn(int(fd), unix.SOL_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Ifindex: int32(ifindex)})
	default:
		return unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_MULTICAST_IF, ifindex)
	}
}

func joinGroup(fd int, group netip.Addr, ifindex int) error {
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return err
	}
	if group.Is4() {
		return unix.SetsockoptIPMreqn(fd, unix.SOL_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(ifindex)})
	}
	// IPv6 delivers a group's packets from every interface on which any socket has joined
	// it. Before Linux 5.7 only a privileged process can prevent that.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, ifindex)
	return unix.SetsockoptIPv6Mreq(fd, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(ifindex)})
}

// explainBindError adds the address and a suggested fix to an error of bind.
func explainBindError(local netip.AddrPort, err error) error {
	fix := "check the address"
	switch {
	case errors.Is(err, unix.EADDRINUSE) && local.Addr().IsMulticast():
		fix = "stop the socket that is bound to that port on every address, such as Soft-RoCE's"
	case errors.Is(err, unix.EADDRINUSE):
		fix = fmt.Sprintf("use another address, or any free port with udp:%v", netip.AddrPortFrom(local.Addr(), 0))
	case errors.Is(err, unix.EADDRNOTAVAIL):
		fix = "name an address of this host, one of those in `ip address`"
	case errors.Is(err, unix.EACCES):
		fix = "use a port of at least 1024"
	}
	return fmt.Errorf("bind %v: %w: %s", local, err, fix)
}
