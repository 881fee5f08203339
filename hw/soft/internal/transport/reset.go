package transport

import (
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A reset reports an RC request for a QP that does not exist, like a TCP RST. It is a UD
// send from and to QP0 with resetQKey, and its payload is the BTH of the request. RoCE has
// no QP0, so other stacks drop it.
const resetQKey = 0x64705253 // "dpRS"

const (
	resetInterval = 500 * time.Microsecond // sustained rate limit
	resetBurst    = 1024
	// resetHoldoff is the minimum time between consecutive resets for one QP. It
	// suppresses those for the rest of a burst of requests.
	resetHoldoff = time.Millisecond
)

// A resetLimiter is a token bucket for the resets that a port sends.
type resetLimiter struct {
	fullAt  time.Duration // when the bucket is full again
	lastQPN hw.QPN
	lastAt  time.Duration
}

func (l *resetLimiter) allow(qpn hw.QPN, now time.Duration) bool {
	if qpn == l.lastQPN && now-l.lastAt < resetHoldoff || l.fullAt-now >= resetBurst*resetInterval {
		return false
	}
	l.fullAt, l.lastQPN, l.lastAt = max(l.fullAt, now)+resetInterval, qpn, now
	return true
}

func isReset(h *wire.Header) bool {
	return h.Opcode == wire.UD|wire.SendOnly && h.DestQPN == hw.SMIQPN && h.QKey == resetQKey
}

// sendReset replies to packet, whose DestQPN does not exist, if it is an RC request. On
// RoCEv2 only a dpeng port gets a reset: another stack does not listen on its source port.
func (p *Port) sendReset(packet *Packet) {
	in := &p.in
	if !isRCRequest(in.Opcode) || in.DestQPN <= hw.GSIQPN || packet.Framing == wire.RoCEv2 && packet.SLID == 0 ||
		!p.resets.allow(in.DestQPN, p.time()) || !p.medium.OwnsAddresses() {
		return
	}
	info := p.medium.Info()
	gidIndex := slices.Index(info.GIDs, packet.GRH.DGID)
	isMember := slices.ContainsFunc(info.PKeys, func(pkey uint16) bool { return ibproto.PKeysMatch(in.PKey, pkey) })
	if gidIndex < 0 || !isMember || ibproto.IsMulticast(packet.GRH.SGID) || packet.Ethernet.Src[0]&1 != 0 {
		return
	}
	route := p.routeFor(&format.Address{
		DLID: packet.SLID, Global: true, GIDIndex: uint8(gidIndex), DGID: packet.GRH.SGID,
		Port: uint8(p.hca.Num), Ethernet: true, DMAC: packet.Ethernet.Src, VLAN: packet.Ethernet.VLAN,
	})
	if route != nil {
		p.out = wire.Header{Opcode: wire.UD | wire.SendOnly, Migrated: true, PKey: in.PKey, QKey: resetQKey}
		p.sendPayload(route, packet.Bytes[:wire.BTHSize])
	}
}

// receiveReset validates a reset by its source and its payload, the quoted BTH.
func (p *Port) receiveReset(packet *Packet, payload []byte) {
	peer := p.peerAt(packet.GRH.SGID, packet.SLID)
	if bth, ok := parseQuotedBTH(payload); ok && peer != nil {
		if c := peer.findSender(packet.GRH.DGID, bth); c != nil {
			c.startResetProbe()
			return
		}
	}
	p.hca.Counters.NoQP++
}
