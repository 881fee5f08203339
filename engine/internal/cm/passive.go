package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	// acceptTimeout is how long a request waits to be accepted or rejected.
	acceptTimeout = time.Minute
	// serviceTimeoutCode is acceptTimeout as an MRA encodes it, rounded up to 69 s.
	serviceTimeoutCode uint8 = 24
)

// receiveREQ adds a new request to its listener's queue, or replies with a REJ. A duplicate
// REQ gets an MRA or the previous reply.
func (m *Manager) receiveREQ(p *port, tid uint64, req *mad.REQ, from mad.Address) {
	key := requestKey{p.portAddress(from), req.ID}
	if c := m.requests[key]; c != nil {
		c.receiveDuplicateREQ()
		return
	}
	reason := hw.RejectStale
	if rej, known := m.timeWait.find(key); rej != nil {
		p.send(rej, from)
		return
	} else if !known {
		c := &conn{manager: m, port: p, state: reqReceived, peerAddress: from, ids: mad.IDs{Remote: req.ID}, tid: tid, peerParams: req.ConnectionParams, peerPrivateData: req.UserData(), request: req}
		if reason = c.enqueue(); reason == 0 {
			return
		}
	}
	// A request that is rejected here keeps no state, so a flood of them uses no memory.
	p.send(mad.NewCM(tid, &mad.REJ{Remote: req.ID, Subject: mad.SubjectREQ, Reason: reason}), from)
}

// enqueue adds a new request to its listener's queue and returns 0, or returns the reason
// to reject it.
func (c *conn) enqueue() hw.RejectReason {
	m, req := c.manager, c.request
	remote, local, err := req.Addrs()
	if err != nil {
		return hw.RejectNoListener
	}
	info, err := m.device.Port(c.port.num)
	if err != nil || c.peerAddress.Global && int(c.peerAddress.GIDIndex) >= len(info.GIDs) {
		return hw.RejectBadGID
	}
	if info.LinkLayer == hw.Ethernet { // Use the packet's addresses, not those that the REQ claims.
		local = netip.AddrPortFrom(wire.AddrOf(info.GIDs[c.peerAddress.GIDIndex]), local.Port())
		remote = netip.AddrPortFrom(wire.AddrOf(c.peerAddress.DGID), remote.Port())
	}
	c.route = hw.Route{Port: c.port.num, GIDIndex: int(c.peerAddress.GIDIndex), Local: local, Remote: remote}

	l := m.findListener(c.port, local)
	switch {
	case l == nil:
		return hw.RejectNoListener
	case req.Type != hw.RC:
		return hw.RejectBadTransport
	case !req.MTU.Valid() || req.MTU > info.MTU:
		return hw.RejectBadMTU
	case l.pendingCount >= l.backlog:
		return hw.RejectNoResources
	case !c.claimPeerQP():
		return hw.RejectStale
	}
	m.addConn(c)
	m.requests[c.requestKey()] = c
	c.startTimeout(acceptTimeout)
	l.add(c)
	return 0
}

func (c *conn) receiveDuplicateREQ() {
	switch c.state {
	case reqReceived, accepting:
		c.send(&mad.MRA{IDs: c.ids, Subject: mad.SubjectREQ, ServiceTimeout: serviceTimeoutCode})
	case repSent, dreqSent:
		c.port.send(c.lastReply, c.peerAddress)
	}
}

// Accept implements [hw.Handshake].
func (c *conn) Accept(qp hw.ConnQP, params hw.ConnParams) error {
	c.manager.mu.Lock()
	defer c.manager.unlock()
	if err := c.checkRequestPending(); err != nil {
		return err
	}
	params.ResponderResources = min(params.ResponderResources, int(c.peerParams.InitiatorDepth))
	params.InitiatorDepth = min(params.InitiatorDepth, int(c.peerParams.ResponderResources))
	rep := &mad.REP{IDs: c.ids, ConnectionParams: c.newLocalParams(qp, &params)}
	copy(rep.PrivateData[:], params.PrivateData)

	c.state = accepting
	c.stopTimer()
	err := c.modifyQPToRTS(qp, c.newQPAttr(rep.ConnectionParams, c.request, &params))
	switch {
	case c.state != accepting:
		return c.cause
	case err != nil:
		if errors.Is(err, hw.ErrInvalid) { // The attributes come from the REQ, not from the caller.
			err = fmt.Errorf("%w: the request names a path that cannot be used: %w", hw.ErrUnreachable, err)
		}
		c.reject(hw.RejectNoResources, nil, err)
		return err
	}
	c.state, c.params, c.qpn, c.mustReportEnd, c.lastReply = repSent, params, rep.QPN, true, mad.NewCM(c.tid, rep)
	_ = c.sendWithRetransmit(c.lastReply, params.Timeout)
	return nil
}

// Reject implements [hw.Handshake].
func (c *conn) Reject(data []byte) error {
	c.manager.mu.Lock()
	defer c.manager.unlock()
	if err := c.checkRequestPending(); err != nil {
		return err
	}
	c.reject(hw.RejectRefused, data, errClosed)
	return nil
}

func (c *conn) checkRequestPending() error {
	switch {
	case c.state == reqReceived:
		return nil
	case c.cause != nil:
		return c.cause
	default:
		return fmt.Errorf("%w: the connection has no pending request", hw.ErrInvalid)
	}
}

func (c *conn) receiveRTU() {
	if c.state == repSent {
		c.confirm()
		c.establish()
	}
}

// confirm records that the peer has received the REP.
func (c *conn) confirm() {
	c.leaveBacklog()
	if f := c.params.Established; f != nil {
		c.manager.callbacks = append(c.manager.callbacks, f)
	}
}
