package transport

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// maxRoutes bounds the routes that a port caches for datagrams.
const maxRoutes = 4096

// sendDatagram returns false, and sends nothing, if the memory of r faulted.
func (c *conn) sendDatagram(r *hca.Request) bool {
	to := &r.Dest
	route, pkey := c.port.routeFor(&to.Address), c.pkeyFor(to)
	if route == nil || pkey == 0 {
		c.port.hca.Counters.SendFailed++
		return true
	}
	h := c.initHeader(wireutil.RequestOpcode(hw.UD, r.Op, true, true), c.psnOf(c.next))
	h.PKey, h.DestQPN, h.SrcQPN, h.QKey = pkey, to.QPN, c.qp.WireNum(), c.qp.QKeyFor(r)
	h.Solicited, h.Imm = r.Flags&hw.Solicited != 0, r.Imm
	if to.HasHeaders {
		h.PSN = to.PSN
	}
	if !mayFault(r, 0, r.Length) {
		return c.qp.PutDatagram(c.port.send(route, int(r.Length)), r)
	}
	payload := c.port.staging[:r.Length]
	if !c.qp.PutDatagram(payload, r) {
		return false
	}
	c.port.sendPayload(route, payload)
	return true
}

// pkeyFor returns the P_Key of a datagram, or 0 if it was unregistered after the post.
// QP1 is a member of every partition of its port.
func (c *conn) pkeyFor(to *format.Dest) uint16 {
	switch {
	case to.HasHeaders:
		return to.PKey
	case c.qp.Kind != hw.GSI:
		return c.pkey
	}
	if keys := c.port.Info().PKeys; int(to.PKeyIndex) < len(keys) {
		return keys[to.PKeyIndex]
	}
	return 0
}

// matchPKey reports whether the QP accepts pkey, and returns its index for QP1.
func (c *conn) matchPKey(pkey uint16) (index uint16, member bool) {
	if c.qp.Kind != hw.GSI {
		return 0, ibproto.PKeysMatch(pkey, c.pkey)
	}
	i := slices.IndexFunc(c.port.Info().PKeys, func(own uint16) bool { return ibproto.PKeysMatch(pkey, own) })
	return uint16(i), i >= 0
}

// routeFor returns the route to an address, or nil if the address is no longer usable.
func (p *Port) routeFor(to *format.Address) Route {
	if p.routesVersion != p.hca.Changes || len(p.routes) >= maxRoutes {
		p.routesVersion = p.hca.Changes
		clear(p.routes)
	}
	route := p.routes[*to]
	if route == nil {
		var err error
		if route, err = p.medium.Route(new(*to)); err != nil {
			return nil
		}
		p.routes[*to] = route
	}
	return route
}

func (c *conn) receiveDatagram(packet *Packet, h *wire.Header, payload []byte) {
	counters := &c.port.hca.Counters
	pkeyIndex, member := c.matchPKey(h.PKey)
	switch {
	case !member:
		counters.BadPKey++
		return
	case h.Opcode == wire.CNP: // UD has no congestion window.
		counters.Congestion++
		return
	case !c.port.hca.AcceptsDatagram(c.qp, h.SrcQPN, h.QKey):
		return
	}
	area := c.port.grhArea[:]
	packet.PutGRHArea(area, len(packet.Bytes))
	from := hca.Datagram{
		GRH:       area,
		SrcQPN:    h.SrcQPN,
		SLID:      packet.SLID,
		SL:        packet.Ethernet.VLAN.Priority,
		VLAN:      packet.Ethernet.VLAN,
		PKeyIndex: pkeyIndex,
		Imm:       h.Imm,
		HasImm:    h.Opcode.Has(wire.Imm),
		Solicited: h.Solicited,
	}
	if !c.qp.ReceiveDatagram(&from, payload) {
		counters.NoReceive++
	}
}
