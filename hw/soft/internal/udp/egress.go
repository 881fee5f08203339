package udp

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/wire"
)

// An egress is how packets to one destination are made to leave through the port's
// interface. Linux routes by destination, whichever interface holds the source address.
type egress uint8

const (
	// egressDefault uses the kernel's route.
	egressDefault egress = iota
	// egressPktinfo names the interface in a control message.
	egressPktinfo
	// egressBoundSocket sends from endpoint.boundFD. For an IPv6 packet with a source
	// address, pktinfo only selects among routes of equal metric.
	egressBoundSocket
)

// An egressPolicy is the decision for one source and destination.
type egressPolicy struct {
	egress egress
	// noRoute is set if the port was opened by interface name, and only other interfaces
	// have a route to the destination.
	noRoute bool
}

// maxEgressPolicies bounds the size of an egressCache.
const maxEgressPolicies = 4096

type egressCache struct {
	policies map[[2]hw.GID]egressPolicy // by source and destination
	version  uint64                     // Medium.routeVersion when policies was last cleared
}

// routeVersion increases whenever an egressPolicy or the interface index may have changed.
func (m *Medium) routeVersion() uint64 { return m.Host.RouteVersion() + m.syncCount }

// egressPolicyFor returns the cached result of chooseEgress.
func (m *Medium) egressPolicyFor(sgid, dgid hw.GID) egressPolicy {
	cache, key := &m.egresses, [2]hw.GID{sgid, dgid}
	if version := m.routeVersion(); cache.version != version || len(cache.policies) >= maxEgressPolicies {
		cache.version = version
		clear(cache.policies)
	}
	policy, ok := cache.policies[key]
	if !ok {
		policy = m.chooseEgress(wire.AddrOf(sgid), wire.AddrOf(dgid))
		cache.policies[key] = policy
	}
	return policy
}

// chooseEgress keeps the kernel's route if that uses the port's interface or stays on
// this host. It also keeps it if the interface cannot transmit, or if the port was opened
// by address and its interface has no equally specific route to the destination.
func (m *Medium) chooseEgress(source, to netip.Addr) egressPolicy {
	index := m.Interface.Index
	// The socket selects the interface for multicast, and the scope ID for link-local IPv6.
	if m.Interface.Loopback || m.Interface.Dummy || to.IsMulticast() || to.Is6() && to.IsLinkLocalUnicast() {
		return egressPolicy{egress: egressDefault}
	}
	preferred := m.Host.LookupRoute(source, to, 0)
	if !preferred.Found || preferred.Local || preferred.Index == index {
		return egressPolicy{egress: egressDefault}
	}
	own, method := m.Host.LookupRoute(source, to, index), egressPktinfo
	if to.Is6() && own.Index != index {
		own, method = m.Host.LookupRoute(netip.Addr{}, to, index), egressBoundSocket
	}
	if m.addr.IsValid() && (!own.Found || own.PrefixLength < preferred.PrefixLength) {
		return egressPolicy{egress: egressDefault}
	}
	return egressPolicy{egress: method, noRoute: !own.Found}
}

// appendPktinfo appends the control message that selects a source address and an interface.
func appendPktinfo(control sock.Control, source netip.Addr, ifindex int) sock.Control {
	index := native.AppendUint32(nil, uint32(ifindex))
	if source.Is4() {
		return control.Append(cmsgPktinfo, slices.Concat(index, source.AsSlice(), make([]byte, 4)))
	}
	return control.Append(cmsgPktinfo6, slices.Concat(source.AsSlice(), index))
}

// openBoundSocket opens e.boundFD unless it is open, and reports whether it now is.
func (m *Medium) openBoundSocket(e *endpoint) bool {
	if e.boundFD >= 0 || e.fd < 0 || e.boundSocketFailed {
		return e.boundFD >= 0
	}
	fd, err := m.openSocket(e, func(fd sock.FD) error {
		// SO_REUSEADDR is set only during the bind, so that no other socket can share the port.
		setReuse := func(value int) error {
			option := sock.Option{Level: unix.SOL_SOCKET, Name: unix.SO_REUSEADDR, Value: value}
			return errors.Join(e.fd.SetOption(option), fd.SetOption(option))
		}
		err := errors.Join(setReuse(1), fd.SetOption(sock.Option{Level: unix.SOL_SOCKET, Name: unix.SO_BINDTOIFINDEX, Value: m.Interface.Index}))
		if err == nil {
			err = fd.Bind(sock.AddrOf(e.local, m.Interface.Index))
		}
		return errors.Join(err, setReuse(0))
	})
	if e.boundFD, e.boundSocketFailed = fd, err != nil; err != nil {
		m.Logger.Warn("IPv6 packets may leave through another interface", "port", m.Num, "interface", m.Interface.Name, "error", err,
			"fix", "use Linux 5.7 or later, or add a source-based routing rule")
	}
	return err == nil
}
