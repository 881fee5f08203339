package cm

import (
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
)

// Close implements [hw.Handshake].
func (c *conn) Close() error {
	c.manager.mu.Lock()
	defer c.manager.unlock()
	c.close()
	return nil
}

// Abort ends handshake, if it is a Manager's, without sending or retransmitting a DREQ. It
// is for a peer that no longer exists: each DREQ would use up one of the ICMP errors that
// the peer's host may send, and so delay the failure of other connections.
func Abort(handshake hw.Handshake) {
	if c, ok := handshake.(*conn); ok {
		c.manager.mu.Lock()
		defer c.manager.unlock()
		c.closed, c.mustReportEnd = true, false
		c.finish(errClosed)
	}
}

func (c *conn) close() {
	c.closed, c.mustReportEnd = true, false
	c.disconnect(errClosed)
}

// disconnect ends the connection with the message that its state requires: a REJ, a DREQ
// or none.
func (c *conn) disconnect(cause error) {
	switch c.state {
	case resolved:
		c.finish(cause)
	case reqSent:
		c.reject(hw.RejectTimeout, nil, cause)
	case repReceived, reqReceived, accepting:
		c.reject(hw.RejectRefused, nil, cause)
	case repSent, established:
		c.state, c.manager.lastDREQ = dreqSent, time.Now()
		c.leaveBacklog()
		c.releasePeerQP()
		c.reportEnd(cause)
		_ = c.sendWithRetransmit(mad.NewCM(rand.Uint64(), &mad.DREQ{IDs: c.ids, RemoteQPN: c.peerParams.QPN}), c.params.Timeout)
	}
}

// reject sends a REJ, and ends the connection.
func (c *conn) reject(reason hw.RejectReason, data []byte, cause error) {
	rej := &mad.REJ{IDs: c.ids, Subject: mad.SubjectOther, Reason: reason}
	switch c.state {
	case reqReceived, accepting:
		rej.Subject = mad.SubjectREQ
	case repReceived:
		rej.Subject = mad.SubjectREP
	}
	if reason == hw.RejectTimeout {
		rej.InfoLength = uint8(len(bigEndian.AppendUint64(rej.Info[:0], c.manager.guid)))
	}
	copy(rej.PrivateData[:], data)
	c.lastReply = mad.NewCM(c.tid, rej)
	c.port.send(c.lastReply, c.peerAddress)
	c.finish(cause)
}

func (c *conn) receiveREJ(rej *mad.REJ) {
	// A REJ of the REQ or REP on an established connection rejects a duplicate. If the peer
	// has really dropped the connection, the next probe detects that.
	if c.state != established || rej.Subject == mad.SubjectOther {
		c.lastReply = nil
		c.finish(&hw.RejectError{Reason: rej.Reason, PrivateData: rej.PrivateData[:]})
	}
}

// receiveDREQ reports whether to reply to dreq with a DREP.
func (c *conn) receiveDREQ(dreq *mad.DREQ) bool {
	switch {
	case c.state == reqSent || dreq.RemoteQPN != c.qpn:
		return false // A DREQ that overtook the REP is retransmitted.
	case c.state == repSent: // The RTU was lost.
		c.confirm()
	}
	c.finish(hw.ErrDisconnected)
	return true
}

// reportEnd records cause unless one is set, and queues the Ended callback.
func (c *conn) reportEnd(cause error) {
	if c.cause == nil {
		c.cause = cause
	}
	if f, cause := c.params.Ended, c.cause; c.mustReportEnd && f != nil {
		c.manager.callbacks = append(c.manager.callbacks, func() { f(cause) })
	}
	c.mustReportEnd = false
}

// finish moves the connection to state ended, and removes it from the manager.
func (c *conn) finish(cause error) {
	m := c.manager
	if c.state == ended {
		return
	}
	if c.state == reqSent {
		close(c.requestDone)
	}
	if c.request != nil {
		if c.state != reqReceived && c.state != accepting {
			c.lastReply = nil
		}
		delete(m.requests, c.requestKey())
		m.timeWait.add(c.requestKey(), c.lastReply)
	}
	c.state = ended
	c.stopTimer()
	c.leaveBacklog()
	c.releasePeerQP()
	c.reportEnd(cause)
	if m.conns[c.ids.Local] == c {
		if delete(m.conns, c.ids.Local); len(m.conns) == 0 && m.drained != nil {
			close(m.drained)
		}
	}
}
