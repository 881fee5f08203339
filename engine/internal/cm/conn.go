package cm

import (
	"container/list"
	"fmt"
	"math/rand/v2"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
)

type state uint8

const (
	resolved state = iota
	reqSent
	repReceived // Connect is moving the QP to RTS
	reqReceived
	accepting // Accept is moving the QP to RTS
	repSent
	established
	dreqSent
	ended
)

var errClosed = fmt.Errorf("connection: %w", hw.ErrClosed)

// A conn implements [hw.Handshake]. Its unexported methods require Manager.mu.
type conn struct {
	manager *Manager
	port    *port
	route   hw.Route

	// Guarded by Manager.mu.
	state           state
	cause           error // why it ended, or is ending
	peerAddress     mad.Address
	ids             mad.IDs
	tid             uint64
	params          hw.ConnParams
	qpn             hw.QPN // the local QP
	peerParams      mad.ConnectionParams
	peerPrivateData []byte
	closed          bool
	mustReportEnd   bool // Connect or Accept has succeeded, and params.Ended has not been called
	retransmitTimer
	keepAlive

	// Used by the active end only.
	sourceGID, targetGID hw.GID
	isResolvingMAC       bool          // the first REQs may fail, until the kernel has resolved the peer's MAC
	requestDone          chan struct{} // closed on leaving state reqSent

	// Used by the passive end only.
	request      *mad.REQ
	lastReply    *mad.MAD      // the REP or REJ, resent for duplicate REQs
	listener     *listener     // set while the request counts against the backlog
	queueElement *list.Element // in listener.queue
}

func (c *conn) peerPort() portAddress { return c.port.portAddress(c.peerAddress) }

func (c *conn) qpKey() qpKey { return qpKey{c.peerPort(), c.peerParams.GUID, c.peerParams.QPN} }

func (c *conn) requestKey() requestKey { return requestKey{c.peerPort(), c.ids.Remote} }

func (c *conn) send(message mad.Payload) { c.port.send(mad.NewCM(c.tid, message), c.peerAddress) }

// Route implements [hw.Handshake].
func (c *conn) Route() hw.Route { return c.route }

// Peer implements [hw.Handshake].
func (c *conn) Peer() hw.Offer {
	c.manager.mu.Lock()
	defer c.manager.unlock()
	return hw.Offer{PrivateData: c.peerPrivateData, ResponderResources: int(c.peerParams.ResponderResources), InitiatorDepth: int(c.peerParams.InitiatorDepth)}
}

// newLocalParams returns this end's parameters for a REQ or REP.
func (c *conn) newLocalParams(qp hw.ConnQP, params *hw.ConnParams) mad.ConnectionParams {
	return mad.ConnectionParams{
		GUID: c.manager.guid, QPN: qp.Num(), PSN: rand.N[hw.PSN](1 << 24), RNRRetries: hw.RNRForever, SRQ: params.SRQ,
		ResponderResources: uint8(params.ResponderResources), InitiatorDepth: uint8(params.InitiatorDepth),
	}
}

// newQPAttr returns the QP's attributes, from the local parameters and the REQ.
func (c *conn) newQPAttr(local mad.ConnectionParams, req *mad.REQ, params *hw.ConnParams) hw.QPAttr {
	// Each end advertises its receive PSN, which is the other end's first send PSN.
	attr := hw.NewQPAttr(hw.Endpoint{Port: c.port.num, PSN: c.peerParams.PSN}, hw.Endpoint{QPN: c.peerParams.QPN, PSN: local.PSN})
	attr.Path, attr.PKeyIndex, attr.MTU = c.peerAddress.Path, c.peerAddress.PKeyIndex, req.MTU
	attr.ResponderResources = int(min(local.ResponderResources, c.peerParams.InitiatorDepth))
	attr.InitiatorDepth = int(min(local.InitiatorDepth, c.peerParams.ResponderResources))
	attr.Retries, attr.RNRRetries, attr.Timeout = params.Retries, min(params.RNRRetries, int(c.peerParams.RNRRetries)), params.ACKTimeout
	return attr
}

// modifyQPToRTS releases Manager.mu while it modifies qp, because a call to a QP may wait
// for the QP's actor.
func (c *conn) modifyQPToRTS(qp hw.ConnQP, attr hw.QPAttr) error {
	c.manager.unlock()
	defer c.manager.mu.Lock()
	for _, to := range []hw.State{hw.StateInit, hw.StateRTR, hw.StateRTS} {
		if err := qp.Modify(to, attr); err != nil {
			return err
		}
	}
	return nil
}

// claimPeerQP registers the peer's QP in Manager.peerQPs. If another connection is
// registered for that QP, that connection is stale: claimPeerQP disconnects it and returns
// false.
func (c *conn) claimPeerQP() bool {
	if stale := c.manager.peerQPs[c.qpKey()]; stale != nil {
		stale.disconnect(fmt.Errorf("%w: the peer reuses its QP %#x for another connection", hw.ErrDisconnected, c.peerParams.QPN))
		return false
	}
	c.manager.peerQPs[c.qpKey()] = c
	return true
}

func (c *conn) releasePeerQP() {
	if c.manager.peerQPs[c.qpKey()] == c {
		delete(c.manager.peerQPs, c.qpKey())
	}
}
