package cm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// The CM response timeout and retry count that a REQ advertises.
const (
	responseTimeoutCode = 18 // 1.07 s
	cmRetries           = 15
)

// Connect implements [hw.Handshake]. If the peer rejects the MTU, it sends a new REQ with
// half that MTU.
func (c *conn) Connect(ctx context.Context, qp hw.ConnQP, params hw.ConnParams) error {
	info, err := c.manager.device.Port(c.port.num)
	if err != nil {
		return err
	}
	req := c.newREQ(&info, qp, &params)

	c.manager.mu.Lock()
	defer c.manager.unlock()
	if c.state != resolved || c.manager.drained != nil {
		return errClosed
	}
	c.params, c.qpn = params, req.QPN
	for c.sendREQAndWait(ctx, req); c.state != repReceived; c.sendREQAndWait(ctx, req) {
		if errors.Is(c.cause, hw.ErrDisconnected) && c.peerPrivateData != nil {
			return c.completeConnect()
		}
		rejection, _ := errors.AsType[*hw.RejectError](c.cause)
		if req.MTU /= 2; rejection == nil || rejection.Reason != hw.RejectBadMTU || !req.MTU.Valid() || c.closed {
			return c.cause
		}
	}

	err = c.modifyQPToRTS(qp, c.newQPAttr(req.ConnectionParams, req, &params))
	switch {
	case c.state == repReceived && err != nil:
		c.reject(hw.RejectNoResources, nil, err)
		return err
	case c.state == repReceived:
		c.send(&mad.RTU{IDs: c.ids})
		c.establish()
	case !errors.Is(c.cause, hw.ErrDisconnected):
		return c.cause
	}
	return c.completeConnect()
}

// completeConnect finishes a Connect that the peer accepted, even if the peer has already
// disconnected.
func (c *conn) completeConnect() error {
	if c.mustReportEnd = !c.closed; c.state == ended {
		c.reportEnd(nil)
	}
	return nil
}

func (c *conn) newREQ(info *hw.PortInfo, qp hw.ConnQP, params *hw.ConnParams) *mad.REQ {
	req := &mad.REQ{
		ConnectionParams: c.newLocalParams(qp, params), Type: hw.RC, Retries: uint8(params.Retries), PKey: info.PKeys[0], MTU: info.MTU,
		RemoteTimeout: responseTimeoutCode, LocalTimeout: responseTimeoutCode, CMRetries: cmRetries,
		Path: mad.CMPath{
			LocalLID: ibproto.PermissiveLID, RemoteLID: ibproto.PermissiveLID, LocalGID: c.sourceGID, RemoteGID: c.targetGID,
			HopLimit: c.peerAddress.HopLimit, ACKTimeout: ibproto.EncodeTimeout(params.ACKTimeout),
		},
	}
	if !c.peerAddress.Global {
		req.Path.LocalLID, req.Path.RemoteLID, req.Path.SubnetLocal = info.LID, c.peerAddress.DLID, true
	}
	if params.MTU != 0 {
		req.MTU = min(req.MTU, params.MTU)
	}
	req.SetAddrs(c.route.Local, c.route.Remote)
	copy(req.UserData(), params.PrivateData)
	return req
}

// sendREQAndWait sends req with a new communication ID. It releases Manager.mu until a REP
// arrives, the connection ends or ctx ends.
func (c *conn) sendREQAndWait(ctx context.Context, req *mad.REQ) {
	if c.manager.drained != nil {
		c.state, c.cause = ended, errClosed
		return
	}
	c.manager.addConn(c)
	requestDone := make(chan struct{})
	c.state, c.cause, c.requestDone, c.maxDeadline = reqSent, nil, requestDone, time.Time{}
	req.ID, c.tid = c.ids.Local, uint64(c.ids.Local)
	if err := c.sendWithRetransmit(mad.NewCM(c.tid, req), c.params.Timeout); err != nil && !c.isResolvingMAC && !errors.Is(err, hw.ErrQueueFull) {
		c.finish(err)
	}
	c.manager.unlock()
	select {
	case <-requestDone:
	case <-ctx.Done():
	}
	c.manager.mu.Lock()
	if c.state == reqSent {
		c.reject(hw.RejectTimeout, nil, context.Cause(ctx))
	}
}

// receiveMRA extends the deadline by the configured Timeout, up to the service timeout of
// the first MRA.
func (c *conn) receiveMRA(mra *mad.MRA) {
	if (c.state != reqSent || mra.Subject != mad.SubjectREQ) && (c.state != repSent || mra.Subject != mad.SubjectREP) {
		return
	}
	if c.maxDeadline.IsZero() {
		c.maxDeadline = time.Now().Add(ibproto.DecodeTimeout(min(mra.ServiceTimeout, serviceTimeoutCode)))
	}
	if deadline := time.Now().Add(min(c.params.Timeout, time.Until(c.maxDeadline))); deadline.After(c.deadline) {
		c.deadline = deadline
	}
}

func (c *conn) receiveREP(rep *mad.REP, from mad.Address) {
	switch {
	case c.state == established && c.request == nil:
		c.send(&mad.RTU{IDs: c.ids})
	case c.state == reqSent:
		c.stopTimer()
		close(c.requestDone)
		c.state, c.ids.Remote, c.peerAddress.DLID, c.peerParams = repReceived, rep.Local, from.DLID, rep.ConnectionParams
		if c.claimPeerQP() {
			c.peerPrivateData = rep.PrivateData[:]
		} else {
			c.reject(hw.RejectStale, nil, fmt.Errorf("%w: the REP names QP %#x of the peer, which is already connected", hw.ErrBusy, rep.QPN))
		}
	}
}
