package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/wire"
)

const hopLimit = 64

// Resolve implements [hw.Connector]. A loopback address is looked up on the shm fabrics
// first.
func (m *Manager) Resolve(ctx context.Context, service netip.AddrPort) (hw.Handshake, error) {
	c := &conn{manager: m, peerAddress: mad.Address{QPN: hw.GSIQPN, QKey: hw.GSIQKey}}
	source, err := c.resolveShm(ctx, service)
	if err != nil && !errors.Is(err, hw.ErrNoListener) {
		return nil, err
	}
	if c.port == nil {
		var roceErr error
		if source, roceErr = c.resolveRoCE(service.Addr()); roceErr != nil {
			return nil, cmp.Or(err, roceErr)
		}
	}
	m.mu.Lock()
	defer m.unlock()
	c.route = hw.Route{Port: c.port.num, GIDIndex: int(c.peerAddress.GIDIndex), Local: netip.AddrPortFrom(source, m.nextPort()), Remote: service}
	return c, nil
}

// resolveShm sets c.port if a fabric has the service.
func (c *conn) resolveShm(ctx context.Context, service netip.AddrPort) (source netip.Addr, err error) {
	for _, p := range c.manager.ports {
		if p.directory == "" || !service.Addr().IsLoopback() {
			continue
		}
		if c.peerAddress.DLID, c.targetGID, err = p.directory.lookup(ctx, service.Port()); errors.Is(err, hw.ErrNoListener) {
			continue
		} else if err != nil {
			return source, err
		}
		info, err := c.manager.device.Port(p.num)
		if err != nil {
			return source, err
		}
		c.port, c.sourceGID = p, info.GIDs[0]
		return service.Addr(), nil
	}
	return source, err
}

// A candidate is a possible source address of a connection.
type candidate struct {
	port          *port
	index         int
	addr          netip.Addr
	isRawEthernet bool // the port writes Ethernet headers itself
}

// resolveRoCE selects the source GID that the host's routing table prefers, or else the
// one with the longest prefix in common with target.
func (c *conn) resolveRoCE(target netip.Addr) (netip.Addr, error) {
	candidates, err := c.manager.listCandidates(target)
	if err != nil {
		return netip.Addr{}, err
	}
	var preferred netip.Addr
	if len(candidates) > 1 {
		preferred, _ = lookupSourceAddr(netip.Addr{}, target, false) // Without a route, none is preferred.
	}
	best := slices.MaxFunc(candidates, func(a, b candidate) int {
		return cmp.Compare(a.routeScore(preferred, target), b.routeScore(preferred, target))
	})
	if target.IsGlobalUnicast() {
		c.isResolvingMAC = best.isRawEthernet
		if _, err := lookupSourceAddr(best.addr, target, c.isResolvingMAC); errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
			return netip.Addr{}, fmt.Errorf("%w: this host has no route from %v to %v", hw.ErrUnreachable, best.addr, target)
		}
	}
	c.port, c.sourceGID, c.targetGID = best.port, wire.GIDOf(best.addr), wire.GIDOf(target)
	c.peerAddress.Path = hw.Path{Global: true, GIDIndex: uint8(best.index), HopLimit: hopLimit, DGID: c.targetGID}
	return best.addr, nil
}

// listCandidates returns the addresses of active RoCE ports that have the target's
// family and can reach its scope.
func (m *Manager) listCandidates(target netip.Addr) (candidates []candidate, err error) {
	reason := "it has no address of that family and scope: open the device on one, as udp:ADDR or udp:IFACE"
	for _, p := range m.ports {
		info, err := m.device.Port(p.num)
		if err != nil {
			return nil, err
		}
		if info.LinkLayer != hw.Ethernet {
			continue
		}
		if info.State != hw.PortActive {
			reason = fmt.Sprintf("the link of port %d is down", p.num)
			continue
		}
		for index, gid := range info.GIDs {
			if addr := wire.AddrOf(gid); !addr.IsUnspecified() && addr.Is4() == target.Is4() && addr.IsLoopback() == target.IsLoopback() {
				candidates = append(candidates, candidate{p, index, addr, len(info.MACs) > 0})
			}
		}
	}
	if len(candidates) == 0 {
		return nil, fmt.Errorf("%w: %s cannot reach %v: %s", hw.ErrUnreachable, m.device.Info().Name, target, reason)
	}
	return candidates, nil
}

// routeScore is highest for the preferred address, and otherwise the length of the prefix
// that c shares with target.
func (c candidate) routeScore(preferred, target netip.Addr) int {
	bits := target.BitLen()
	if c.addr == preferred {
		return bits + 1
	}
	for target = target.WithZone(""); !netip.PrefixFrom(c.addr, bits).Contains(target); {
		bits--
	}
	return bits
}

// lookupSourceAddr returns the source address of the kernel's route to target, restricted
// to from if that is valid. Connecting a UDP socket sends nothing. With resolveMAC, it
// sends an empty datagram to the discard port, so that the kernel resolves the next hop's
// MAC.
func lookupSourceAddr(from, target netip.Addr, resolveMAC bool) (netip.Addr, error) {
	const discardPort = 9
	conn, err := new(net.Dialer).DialUDP(context.Background(), "udp", netip.AddrPortFrom(from, 0), netip.AddrPortFrom(target, discardPort))
	if err != nil {
		return netip.Addr{}, err
	}
	if resolveMAC {
		_, err = conn.Write(nil)
	}
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone(""), errors.Join(err, conn.Close())
}
