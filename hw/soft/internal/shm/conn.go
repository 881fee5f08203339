package shm

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

const (
	// retransmitDelay is the delay before a dropped batch is retransmitted.
	retransmitDelay = 2 * time.Millisecond
	// unreliableTimeout is how long a UC or UD message waits for a peer that does not poll.
	unreliableTimeout = time.Second
	// madTimeout replaces unreliableTimeout on QP0 and QP1, where one waiting message
	// blocks those for all other peers.
	madTimeout = 20 * time.Millisecond
)

// A conn is one QP's transport. It implements [hca.DirectTransport]. The HCA's lock guards
// it.
type conn struct {
	link    *link
	qp      *hca.QP
	session *session // of the last request; nil if there is none

	// The requester.
	offset          uint32  // bytes sent of the request at the cursor
	sentPacketCount hw.PSN  // packets since the starting PSN
	inflightCount   int     // batches of the current epoch in the ring
	epoch           uint32  // in-flight batches of an earlier epoch are ignored
	twoSidedEnd     hca.Seq // one past the last request that consumes a receive
	isBlocked       bool    // is in session.blockedConns
	draining        bool    // Transmit must be called when inflightCount reaches 0
	retransmitTimer hca.Timer
	ackTimer        hca.Timer
	progressed      bool // since ackTimer started
	wasDropped      bool // the last batch found no port, or no QP that expected it
	timeoutCount    int
	rnrRetries      int
	// missingSince is when the peer's port or QP was first found not to exist, or 0.
	missingSince time.Duration

	// The responder.
	expectedPSN  hw.PSN
	inSend       bool     // a multi-packet send is incomplete
	inWrite      bool     // a multi-packet write is incomplete
	grantSession *session // the session in which the QP's grant is published

	outbound, inbound *frameStream // nil unless the port captures
}

func (l *link) Attach(qp *hca.QP) (hca.Transport, error) {
	c := &conn{link: l, qp: qp, expectedPSN: qp.Attr.RecvPSN}
	c.retransmitTimer.Fire, c.ackTimer.Fire = qp.Resume, c.handleTimeout
	if qp.Type == hw.UD {
		return c, nil
	}
	// Dialing now, not at the first request, lets a QP that only receives detect the exit
	// of its peer.
	var err error
	c.session, err = l.route(qp.Attr.Path.DLID)
	return c, err
}

func (c *conn) Detach() {
	c.cancelInflight()
	c.RevokeGrant()
	c.link.hca.StopTimer(&c.retransmitTimer)
	c.link.hca.StopTimer(&c.ackTimer)
}

// cancelInflight cancels the in-flight batches and ignores their results.
func (c *conn) cancelInflight() {
	c.markCanceled()
	c.invalidateInflight()
}

// markCanceled marks the headers of the in-flight batches. The responder checks the mark as
// it copies by reference, so it never uses a buffer that the application has reused.
func (c *conn) markCanceled() {
	if s := c.session; c.inflightCount > 0 && !s.closed {
		for i := range s.inflight.Len() {
			if batch := s.inflight.At(i); batch.conn == c {
				batch.header.cancel()
			}
		}
	}
}

// CancelReferences implements [hca.DirectTransport]. The responder reports a canceled RC
// batch as dropped, so it is retransmitted.
func (c *conn) CancelReferences() {
	switch {
	case c.link.tap != nil: // A port that captures sends nothing by reference.
	case c.qp.Type == hw.RC:
		c.markCanceled()
	default:
		c.dropInflight()
	}
}

func (c *conn) invalidateInflight() {
	c.epoch++
	c.inflightCount, c.draining = 0, false
}

// startACKTimer starts ackTimer unless it is running. Progress does not restart the timer,
// which would read the clock, so a timeout can be up to one period late.
func (c *conn) startACKTimer() {
	if c.ackTimer.Running() {
		return
	}
	period := c.qp.Attr.Timeout
	if c.qp.Type != hw.RC {
		period = c.dropTimeout()
	}
	if period > 0 {
		c.progressed = false
		c.link.hca.StartTimer(&c.ackTimer, period)
	}
}

func (c *conn) handleTimeout() {
	if s := c.session; s != nil && !s.closed {
		s.recordAck(s.out.Consumed())
		s.completeAcked()
	}
	switch {
	case c.qp.Transport != c || !c.qp.HasStartedSends():
		c.timeoutCount = 0
		return
	case c.progressed || c.retransmitTimer.Running() && !c.wasDropped:
		c.timeoutCount = 0
	case c.qp.Type != hw.RC:
		if c.session != nil {
			c.session.stalledFor = max(c.session.stalledFor, c.dropTimeout())
		}
		c.dropInflight()
	case c.timeoutCount == c.qp.Attr.Retries:
		c.qp.FailSend(hw.RetryExceeded, c.explainTimeout())
		return
	default:
		c.timeoutCount++
		c.link.hca.Counters.Timeouts++
	}
	c.startACKTimer()
}

func (c *conn) dropTimeout() time.Duration {
	if c.qp.Kind.IsSpecial() {
		return madTimeout
	}
	return unreliableTimeout
}

func (c *conn) explainTimeout() error {
	cause := "its process is stopped or does not poll"
	if c.wasDropped {
		cause = "its QP has failed, or is not connected to this QP with this PSN"
	}
	return fmt.Errorf("%w for %v: %s", hw.ErrTimeout, time.Duration(c.qp.Attr.Retries+1)*c.qp.Attr.Timeout, cause)
}

// failIfMissing handles a report that the peer's port or QP does not exist. It fails the QP
// once such reports have lasted [hca.PeerLossDelay], and returns whether it did.
func (c *conn) failIfMissing(cause error) bool {
	now := c.link.hca.Now()
	if c.missingSince = cmp.Or(c.missingSince, now); now-c.missingSince < hca.PeerLossDelay || c.qp.Attr.Timeout == 0 {
		return false
	}
	c.qp.FailPeerLost(cause)
	return true
}

// dropInflight discards the in-flight UC or UD requests. As on a lossy network, they
// complete with success.
func (c *conn) dropInflight() {
	c.cancelInflight()
	if c.offset > 0 {
		c.offset = 0
		c.qp.Rewind(c.qp.Cursor() + 1)
	}
	c.qp.Complete(c.qp.Cursor())
	c.isBlocked = false
	c.qp.Schedule()
}

// handlePeerLoss updates the QP after all sessions with lid have closed.
func (c *conn) handlePeerLoss(lid hw.LID, cause error) {
	if c.qp.Type == hw.RC && c.qp.Attr.Path.DLID == lid {
		c.qp.FailPeerLost(cause)
	} else if c.session != nil && c.session.closed {
		c.dropInflight()
		c.session = nil
	}
}

// findSession returns the session for r, or nil if the destination port is absent.
func (c *conn) findSession(r *hca.Request) *session {
	lid := c.qp.Attr.Path.DLID
	if c.qp.Type == hw.UD {
		lid = r.Dest.DLID
	}
	if s := c.session; s != nil && s.lid == lid && s.successor == nil {
		return s
	}
	var err error
	if c.session, err = c.link.route(lid); err != nil {
		c.link.hca.Logger.Warn("shm: cannot reach a peer", "error", err)
	}
	return c.session
}
