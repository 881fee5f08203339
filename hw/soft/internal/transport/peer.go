package transport

import (
	"cmp"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// A peerAddress identifies a remote port. udpPort is 0 for RoCEv1.
type peerAddress struct {
	gid     hw.GID
	udpPort uint16
}

// peerAt returns the peer with a GID and a LID, or nil if no RC QP is connected to it.
func (p *Port) peerAt(gid hw.GID, lid hw.LID) *peer { return p.peers[p.peerAddressOf(gid, lid)] }

// peerAddressOf maps the lid 0 of another RoCEv2 stack to the standard UDP port.
func (p *Port) peerAddressOf(gid hw.GID, lid hw.LID) peerAddress {
	if p.hca.Framing == wire.RoCEv1 {
		return peerAddress{gid: gid}
	}
	return peerAddress{gid, uint16(cmp.Or(lid, wire.UDPPort))}
}

// A peer is a remote port to which at least one RC QP is connected.
type peer struct {
	port    *Port
	address peerAddress
	// conns is keyed by DestQPN. Several QPs may have the same one, as after a restart
	// of the peer.
	conns     map[hw.QPN][]*conn
	lastError timedError

	probe       *lossProbe    // nil unless the peer's UDP port was reported closed
	nextProbeAt time.Duration // rate limit of startUnconfirmedProbe
}

func (c *conn) joinPeer() {
	p, attr := c.port, &c.qp.Attr
	address := p.peerAddressOf(attr.Path.DGID, c.peerLID)
	if c.peer = p.peers[address]; c.peer == nil {
		c.peer = &peer{port: p, address: address, conns: map[hw.QPN][]*conn{}}
		p.peers[address] = c.peer
	}
	c.peer.conns[attr.DestQPN] = append(c.peer.conns[attr.DestQPN], c)
}

func (c *conn) leavePeer() {
	c.stopResetProbe()
	peer, qpn := c.peer, c.qp.Attr.DestQPN
	if peer.conns[qpn] = slices.DeleteFunc(peer.conns[qpn], func(other *conn) bool { return other == c }); len(peer.conns[qpn]) == 0 {
		delete(peer.conns, qpn)
	}
	if len(peer.conns) == 0 {
		peer.stopProbe()
		delete(c.port.peers, peer.address)
	}
}

// findSender returns the conn that sent a request with bth from sgid, if that request is
// unacknowledged or is the conn's probe. Otherwise it returns nil. An attacker who cannot
// see the connection's packets must guess both DestQPN and PSN, which are random.
func (r *peer) findSender(sgid hw.GID, bth quotedBTH) *conn {
	if !isRCRequest(bth.opcode) {
		return nil
	}
	for _, c := range r.conns[bth.destQPN] {
		index := c.indexOf(bth.psn)
		isProbe := index == c.unacked-1 && c.probedAt != 0 && r.port.time()-c.probedAt <= maxRTO
		if sgid == c.localGID && (isProbe || c.unacked <= index && index < c.sentEnd) {
			return c
		}
	}
	return nil
}

// failableConns returns the conns that peer loss may fail, in the order of their QPNs.
func (r *peer) failableConns() (conns []*conn) {
	for _, list := range r.conns {
		for _, c := range list {
			if c.isFailable() {
				conns = append(conns, c)
			}
		}
	}
	slices.SortFunc(conns, func(a, b *conn) int { return cmp.Compare(a.qp.Num, b.qp.Num) })
	return conns
}

// isFailable reports whether the QP can send a probe and has a finite Timeout.
func (c *conn) isFailable() bool {
	return (c.qp.State == hw.StateRTS || c.qp.State == hw.StateSQD) && c.qp.Attr.Timeout > 0
}
