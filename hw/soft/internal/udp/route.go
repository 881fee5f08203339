package udp

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

var native = binary.NativeEndian

// The control messages that are sent and received.
const (
	cmsgTTL      sock.ControlType = unix.SOL_IP<<16 | unix.IP_TTL
	cmsgTOS      sock.ControlType = unix.SOL_IP<<16 | unix.IP_TOS
	cmsgPktinfo  sock.ControlType = unix.SOL_IP<<16 | unix.IP_PKTINFO
	cmsgHopLimit sock.ControlType = unix.SOL_IPV6<<16 | unix.IPV6_HOPLIMIT
	cmsgClass    sock.ControlType = unix.SOL_IPV6<<16 | unix.IPV6_TCLASS
	cmsgFlowInfo sock.ControlType = unix.SOL_IPV6<<16 | ipv6FlowInfo
	cmsgPktinfo6 sock.ControlType = unix.SOL_IPV6<<16 | unix.IPV6_PKTINFO
	cmsgSegment  sock.ControlType = unix.SOL_UDP<<16 | unix.UDP_SEGMENT
	cmsgGRO      sock.ControlType = unix.SOL_UDP<<16 | unix.UDP_GRO
)

// A route implements [transport.Route].
type route struct {
	medium   *Medium
	from     *endpoint
	flow     icrc.Flow
	envelope wire.Envelope

	// The remaining fields are set by refresh.
	version uint64 // of Medium.routeVersion
	policy  egressPolicy
	to      sock.Addr
	control sock.Control // overrides the socket's defaults
}

// Route implements [transport.Medium].
func (m *Medium) Route(to *format.Address) (transport.Route, error) {
	e, err := m.NewEnvelope(to.Path)
	switch {
	case err != nil:
		return nil, err
	case ibproto.IsMulticast(to.DGID) && m.Interface.Loopback && !e.IsIPv4():
		return nil, fmt.Errorf("%w: Linux has no IPv6 multicast on loopback: use IPv4, or another interface", hw.ErrUnreachable)
	case e.UDP.DstPort >= minForeignPort:
		return nil, fmt.Errorf("%w: DLID %d: use the LID that the peer's port reports, or 0 for another stack", hw.ErrInvalid, to.DLID)
	}
	from := m.endpoints[e.GRH.SGID]
	if from == nil {
		return nil, fmt.Errorf("%w: GID index %d has no socket", hw.ErrInvalid, to.GIDIndex)
	}
	r := &route{medium: m, from: from, flow: wireutil.NewFlow(&e), envelope: e}
	if r.refresh(); r.policy.noRoute {
		return nil, fmt.Errorf("%w: %s has no route to %v: add one, or open udp:%v to use another interface's route",
			hw.ErrUnreachable, m.Interface.Name, wire.AddrOf(to.DGID), from.local.Addr())
	}
	to.Ethernet = true // The kernel resolves the MAC.
	return r, nil
}

// refresh updates the fields that depend on the interface and on the routing tables.
func (r *route) refresh() {
	m, grh := r.medium, &r.envelope.GRH
	if reopened := m.endpoints[grh.SGID]; reopened != nil {
		r.from = reopened
	}
	r.version, r.policy = m.routeVersion(), m.egressPolicyFor(grh.SGID, grh.DGID)
	if r.policy.egress == egressBoundSocket && !m.openBoundSocket(r.from) {
		r.policy.egress = egressPktinfo
	}
	r.to = sock.AddrOf(netip.AddrPortFrom(wire.AddrOf(grh.DGID), r.envelope.UDP.DstPort), m.Interface.Index)
	if r.control = controlFor(&r.envelope); r.policy.egress == egressPktinfo {
		r.control = appendPktinfo(r.control, r.from.local.Addr(), m.Interface.Index)
	}
}

func controlFor(e *wire.Envelope) (c sock.Control) {
	hopLimit, class := cmsgHopLimit, cmsgClass
	if e.IsIPv4() {
		hopLimit, class = cmsgTTL, cmsgTOS
	} else if e.GRH.FlowLabel != 0 {
		c = c.Append(cmsgFlowInfo, binary.BigEndian.AppendUint32(nil, e.GRH.FlowLabel))
	}
	if e.GRH.HopLimit != hw.DefaultHopLimit {
		c = c.Append(hopLimit, native.AppendUint32(nil, uint32(e.GRH.HopLimit)))
	}
	if e.GRH.TrafficClass != 0 {
		c = c.Append(class, native.AppendUint32(nil, uint32(e.GRH.TrafficClass)))
	}
	return c
}

// clearFlowLabel removes the route's flow label, and reports whether it had one. Once any
// socket in the namespace has leased a label exclusively, Linux rejects labels without a
// lease. The label only balances load, and the ICRC does not cover it.
func (r *route) clearFlowLabel() bool {
	if r.envelope.IsIPv4() || r.envelope.GRH.FlowLabel == 0 {
		return false
	}
	r.envelope.GRH.FlowLabel = 0
	r.refresh()
	return true
}

// equal reports whether two routes give their packets the same headers.
func (r *route) equal(other *route) bool {
	return r.from == other.from && r.to == other.to && slices.Equal(r.control, other.control)
}

// socket returns the socket to send from, or -1 while the port lacks the source address.
func (r *route) socket() sock.FD {
	switch {
	case r.from.removedAt != 0:
		return -1
	case r.policy.egress == egressBoundSocket:
		return r.from.boundFD
	default:
		return r.from.fd
	}
}
