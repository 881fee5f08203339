package cm

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/ibproto"
)

func (m *Manager) receive(p *port, packet *mad.MAD, from mad.Address) {
	if from.Global && ibproto.IsMulticast(from.DGID) {
		return // The source is forged, and a reply would be multicast.
	}
	m.mu.Lock()
	defer m.unlock()
	h := packet.Header()
	if h.Method != mad.Send {
		m.receiveProbe(p, packet, from)
		return
	}
	message, _ := mad.ParseCM(packet) // An unknown message is dropped.
	switch message := message.(type) {
	case *mad.REQ:
		m.receiveREQ(p, h.TID, message, from)
	case *mad.MRA:
		if c := m.find(p, message.IDs, from); c != nil {
			c.receiveMRA(message)
		}
	case *mad.REJ:
		if c := m.findForREJ(p, message.IDs, from); c != nil {
			c.receiveREJ(message)
		}
	case *mad.REP:
		if c := m.find(p, message.IDs, from); c != nil {
			c.receiveREP(message, from)
		} else {
			p.send(mad.NewCM(h.TID, &mad.REJ{IDs: swapIDs(message.IDs), Subject: mad.SubjectREP, Reason: hw.RejectBadID}), from)
		}
	case *mad.RTU:
		if c := m.find(p, message.IDs, from); c != nil {
			c.receiveRTU()
		}
	case *mad.DREQ:
		if c := m.find(p, message.IDs, from); c == nil || c.receiveDREQ(message) {
			p.send(mad.NewCM(h.TID, &mad.DREP{IDs: swapIDs(message.IDs)}), from)
		}
	case *mad.DREP:
		if c := m.find(p, message.IDs, from); c != nil && c.state == dreqSent {
			c.finish(nil)
		}
	}
}

// find returns the connection with these IDs, or nil unless from is that connection's
// peer.
func (m *Manager) find(p *port, ids mad.IDs, from mad.Address) *conn {
	c := m.conns[ids.Remote]
	switch {
	case c == nil:
		return nil
	case c.state == reqSent: // The peer's ID is not known yet, nor on RoCE its UDP port.
		if c.peerAddress.Global {
			from.DLID = c.peerAddress.DLID
		}
	case c.ids.Remote != ids.Local:
		return nil
	}
	if p.portAddress(from) != c.peerPort() {
		return nil
	}
	return c
}

// findForREJ is find for a REJ, the only message that may lack the local ID: its sender
// may abort before it receives the REP. In any other message, the local ID proves that the
// sender receives this end's messages and has not forged its address.
func (m *Manager) findForREJ(p *port, ids mad.IDs, from mad.Address) *conn {
	if c := m.requests[requestKey{p.portAddress(from), ids.Local}]; ids.Remote == 0 && c != nil && c.state != established {
		return c
	}
	return m.find(p, ids, from)
}

// swapIDs returns the communication IDs of a received message for use in its reply.
func swapIDs(ids mad.IDs) mad.IDs { return mad.IDs{Local: ids.Remote, Remote: ids.Local} }
