package transport

import (
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A conn is the transport state of one QP. It implements [hca.Transport].
type conn struct {
	port *Port
	qp   *hca.QP
	pkey uint16
	mtu  int

	// RC and UC.
	route     Route
	localGID  hw.GID
	peerLID   hw.LID        // the peer's UDP port if it is a dpeng udp port; otherwise 0
	lastCNPAt time.Duration // when the last congestion notification was sent

	// RC.
	peer       *peer
	resetProbe *lossProbe    // nil unless the peer has reported that DestQPN does not exist
	probedAt   time.Duration // when sendProbe last ran

	requester
	responder
	diagnostics
}

const (
	// packetBudget is the maximum number of packets that a QP sends before other QPs run.
	packetBudget = 128
	// cnpInterval is the minimum time between two congestion notifications to a peer.
	cnpInterval = 50 * time.Microsecond
	// ecnCE is the "congestion experienced" code point in the traffic class.
	ecnCE = 3
)

// Attach implements [hca.Link].
func (p *Port) Attach(qp *hca.QP) (hca.Transport, error) {
	info, attr := p.medium.Info(), &qp.Attr
	c := &conn{port: p, qp: qp, pkey: info.PKeys[attr.PKeyIndex], mtu: int(attr.MTU)}
	if qp.Type == hw.UD {
		c.mtu = int(info.MTU)
		return c, nil
	}
	var err error
	if c.route, err = p.medium.Route(&qp.Peer); err != nil {
		return nil, err
	}
	c.localGID, c.expectedPSN = info.GIDs[attr.Path.GIDIndex], attr.RecvPSN
	if info.LID != 0 {
		c.peerLID = ibproto.PeerPort(&attr.Path)
	}
	c.window = newWindow(p.medium.PacketCapacity(attr.MTU))
	c.timer.Fire = c.handleTimeout
	if qp.Type == hw.RC {
		c.joinPeer()
	}
	return c, nil
}

// Transmit implements [hca.Transport].
func (c *conn) Transmit() {
	if c.qp.Type == hw.RC {
		c.transmitReliable()
		c.port.flushOrDefer()
	} else {
		c.transmitUnreliable()
		c.port.flush() // The requests have completed, so their packets cannot be deferred.
	}
}

// Detach implements [hca.Transport]. It acknowledges the requests that were executed.
func (c *conn) Detach() {
	c.port.hca.StopTimer(&c.timer)
	c.setSending(false)
	if c.peer != nil {
		c.leavePeer()
	}
	if c.responses.Len() == 0 && (c.pendingACK != noACK || c.needsDelayedACK) {
		c.sendPendingACK()
	}
	c.port.flush()
}

// isDetached reports whether the QP has failed or been reset since c was attached.
func (c *conn) isDetached() bool { return c.qp.Transport != c }

// initHeader sets the BTH fields of port.out for a packet to the connected QP.
func (c *conn) initHeader(opcode wire.Opcode, psn hw.PSN) *wire.Header {
	h := &c.port.out
	h.Opcode, h.PSN, h.PKey, h.DestQPN = opcode, psn, c.pkey, c.qp.Attr.DestQPN
	h.Solicited, h.AckRequest, h.BECN = false, false, false
	return h
}

// receive processes a packet that is addressed to the QP.
func (c *conn) receive(packet *Packet, h *wire.Header, payload []byte) {
	counters := &c.port.hca.Counters
	switch {
	case c.qp.Type == hw.UD:
		c.receiveDatagram(packet, h, payload)
		return
	case !ibproto.PKeysMatch(h.PKey, c.pkey):
		counters.BadPKey++
		return
	case packet.GRH.SGID != c.qp.Attr.Path.DGID || packet.GRH.DGID != c.localGID || c.peerLID != 0 && packet.SLID != c.peerLID:
		counters.WrongSource++
		return
	}

	if c.resetProbe != nil && c.resetProbe.cancelable {
		c.stopResetProbe()
	}
	if packet.Framing == wire.RoCEv2 && packet.GRH.TrafficClass&ecnCE == ecnCE && h.Opcode != wire.CNP {
		c.sendCNP()
	}
	if h.Opcode == wire.CNP || h.BECN {
		counters.Congestion++
		c.window.halve(c.unacked, c.sentEnd)
	}
	switch kind := wireutil.KindOf(h.Opcode); {
	case kind == wireutil.KindCNP:
	case kind != wireutil.KindRequest:
		c.receiveResponse(h, payload)
	case c.qp.Type == hw.RC:
		c.receiveRCRequest(h, payload)
	default:
		c.receiveUCRequest(h, payload)
	}
}

// sendCNP sends a congestion notification, at most once per cnpInterval.
func (c *conn) sendCNP() {
	if now := c.port.time(); c.lastCNPAt == 0 || now-c.lastCNPAt >= cnpInterval {
		c.lastCNPAt = now
		c.initHeader(wire.CNP, 0).BECN = true
		c.port.send(c.route, 0)
	}
}
