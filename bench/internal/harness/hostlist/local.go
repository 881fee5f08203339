package hostlist

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/dpeng/dpeng/bench/internal/harness"
)

// Local is this process's entry in a host list.
type Local struct {
	Index    int
	Addr     netip.Addr   // at which the other hosts reach this one
	Listener net.Listener // for control connections; the caller closes it

	sharesAddr bool // another entry resolves to the same address
}

// DefaultDevice returns the name of the udp device at Addr.
func (l Local) DefaultDevice() string {
	if l.sharesAddr {
		return "udp:" + netip.AddrPortFrom(l.Addr, 0).String()
	}
	return "udp:" + l.Addr.String()
}

// Listen finds the first of hosts that has a local address and a free TCP port, and
// listens on that port.
func Listen(ctx context.Context, hosts []Host) (Local, error) {
	addrs, err := resolveHosts(ctx, hosts)
	if err != nil {
		return Local{}, harness.WrapInputError(err)
	}
	interfaceAddrs, err := net.InterfaceAddrs()
	if err != nil {
		return Local{}, err
	}
	nonLoopbackIndex := slices.IndexFunc(addrs, func(a netip.Addr) bool { return !a.IsLoopback() })
	lastErr := harness.InputErrorf("this host is none of the %d peers: list every host, this one included", len(hosts))
	for i, addr := range addrs {
		if !addr.IsLoopback() && !slices.ContainsFunc(interfaceAddrs, func(a net.Addr) bool { return strings.HasPrefix(a.String(), addr.WithZone("").String()+"/") }) {
			continue
		}
		local := Local{Index: i, Addr: addr, sharesAddr: slices.Contains(addrs[:i], addr) || slices.Contains(addrs[i+1:], addr)}
		bind := Host{addr.String(), hosts[i].Port}
		// Many hosts resolve their own name to loopback, while their peers resolve it to
		// a routable address.
		if addr.IsLoopback() && nonLoopbackIndex >= 0 {
			bind.Name, local.Addr = "", findSourceAddr(addrs[nonLoopbackIndex])
		}
		if local.Listener, err = new(net.ListenConfig).Listen(ctx, "tcp", bind.Address()); err == nil {
			return local, nil
		}
		lastErr = fmt.Errorf("%w: start one process for each peer of the list", err)
	}
	return Local{}, lastErr
}

// resolveHosts returns one address for each host, preferring IPv4.
func resolveHosts(ctx context.Context, hosts []Host) ([]netip.Addr, error) {
	addrs := make([]netip.Addr, len(hosts))
	for i, host := range hosts {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host.Name)
		if err != nil {
			return nil, err
		}
		addrs[i] = found[max(slices.IndexFunc(found, func(a netip.Addr) bool { return a.Unmap().Is4() }), 0)].Unmap()
	}
	return addrs, nil
}

// findSourceAddr returns the source address of the route to destination. It sends no packet.
func findSourceAddr(destination netip.Addr) netip.Addr {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(destination, DefaultPort)))
	if err != nil {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1}) // Dialing that peer will report the missing route.
	}
	defer func() { _ = conn.Close() }()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}
