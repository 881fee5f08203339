package cm

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
)

// A keep-alive probe is a Get of the CM's ClassPortInfo, so it uses no entry of the
// application's queues. Any response from another stack, even an error status, shows that
// its host is alive; its kernel sends a DREQ for a process that exits. dpeng also puts the
// communication IDs in the unused last bytes of the MAD, and responds with
// statusUnknownConn if it has no such connection.
const (
	classPortInfo     mad.Attribute = 1
	probeIDsOffset                  = mad.Size - 8
	statusUnknownConn mad.Status    = 0xd9 << 8 // in the class-specific bits
)

type keepAlive struct {
	peerRespondsToProbes bool
	inGracePeriod        bool // the current probe has had no response for KeepAlive
}

// establish enters state established and starts the keep-alive timer. On RoCE only dpeng
// reports a LID. Any other peer is probed immediately, to learn whether it responds.
func (c *conn) establish() {
	c.state, c.peerRespondsToProbes = established, c.peerAddress.DLID != 0
	if c.stopTimer(); c.peerRespondsToProbes {
		c.recordPeerActivity()
	} else if c.params.KeepAlive > 0 {
		c.sendProbe()
	}
}

// recordPeerActivity schedules the next probe after a fifth of KeepAlive, rounded so that
// the timers of many connections fire together.
func (c *conn) recordPeerActivity() {
	const steps = 100
	if c.peerRespondsToProbes = true; c.state == established && c.params.KeepAlive > 0 {
		interval := c.params.KeepAlive / 5
		c.startTimeout(time.Until(time.Now().Add(interval).Truncate(interval / steps)))
	}
}

func (c *conn) sendProbe() {
	m := mad.New(mad.Header{Class: mad.ClassCM, ClassVersion: mad.CMVersion, Method: mad.Get, TID: uint64(c.ids.Local), Attribute: classPortInfo})
	bigEndian.PutUint32(m[probeIDsOffset:], uint32(c.ids.Local))
	bigEndian.PutUint32(m[probeIDsOffset+4:], uint32(c.ids.Remote))
	c.inGracePeriod = false
	_ = c.sendWithRetransmit(m, c.params.KeepAlive)
}

func (c *conn) handleKeepAliveTimeout() {
	switch {
	case c.message == nil:
		c.sendProbe()
	case !c.peerRespondsToProbes: // The peer's stack ignores probes, so a timeout proves nothing.
		c.stopTimer()
	case !c.inGracePeriod:
		// An outage shorter than KeepAlive may have dropped every transmission so far. It
		// has ended by now, so probe for one more retransmission interval.
		c.inGracePeriod = true
		_ = c.sendWithRetransmit(c.message, c.maxInterval)
	default:
		c.disconnect(fmt.Errorf("%w: %v answered no keep-alive probe for QP %#x within %v", hw.ErrTimeout, c.route.Remote, c.qpn, c.params.KeepAlive))
	}
}

// receiveProbe handles a probe, or the response to one.
func (m *Manager) receiveProbe(p *port, packet *mad.MAD, from mad.Address) {
	h := packet.Header()
	if h.Method.IsResponse() {
		switch c := m.conns[mad.CommID(h.TID)]; {
		case c == nil || c.state != established || c.peerPort() != p.portAddress(from):
		case h.Status == statusUnknownConn:
			c.finish(fmt.Errorf("%w: %w: %v no longer knows the connection of QP %#x, as after a restart", hw.ErrDisconnected, hw.ErrPeerLost, c.route.Remote, c.qpn))
		default:
			c.recordPeerActivity()
		}
		return
	}
	if h.Attribute != classPortInfo {
		p.send(packet.Response(mad.StatusBadAttribute), from)
		return
	}

	var status mad.Status
	if ids := (mad.IDs{Local: mad.CommID(bigEndian.Uint32(packet[probeIDsOffset:])), Remote: mad.CommID(bigEndian.Uint32(packet[probeIDsOffset+4:]))}); ids.Remote != 0 {
		if c := m.find(p, ids, from); c == nil {
			status = statusUnknownConn
		} else {
			c.recordPeerActivity()
		}
	}
	response := packet.Response(status)
	clear(response.Data())
	copy(response.Data(), []byte{mad.BaseVersion, mad.CMVersion, 7: responseTimeoutCode})
	p.send(response, from)
}
