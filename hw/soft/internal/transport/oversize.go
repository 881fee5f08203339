package transport

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// oversizeTimeout is how long one packet must keep failing with EMSGSIZE before its
// request fails. A QP's MTU is fixed, but an interface's may be low for a moment, as
// between its creation and its configuration.
const oversizeTimeout = 200 * time.Millisecond

// An oversizedPacket tracks the earliest packet that repeatedly fails with EMSGSIZE.
type oversizedPacket struct {
	timedError
	psn     hw.PSN
	firstAt time.Duration
}

// record stores err if psn is o.psn. It starts tracking psn instead if psn is earlier, or
// if isStale is set.
func (o *oversizedPacket) record(err DeliveryError, psn hw.PSN, now time.Duration, isStale bool) {
	if distance := ibproto.SubPSN(psn, o.psn); o.at == 0 || isStale || distance < 0 {
		o.psn, o.firstAt = psn, now
	} else if distance > 0 {
		return
	}
	o.timedError = timedError{err, now}
}

func (o *oversizedPacket) isPersistent() bool { return o.at-o.firstAt >= oversizeTimeout }

func (c *conn) recordOversizedRequest(err DeliveryError, psn hw.PSN, now time.Duration) {
	if c.oversizedRequest == nil {
		c.oversizedRequest = new(oversizedPacket)
	}
	o := c.oversizedRequest
	o.record(err, psn, now, c.indexOf(o.psn) < c.unacked || o.at < c.progressAt)
}

// isRequestOversized reports whether the last transmission of an unacknowledged packet
// failed with a persistent EMSGSIZE. A QP with a Timeout of 0 retries regardless.
func (c *conn) isRequestOversized() bool {
	o := c.oversizedRequest
	return o != nil && c.qp.Attr.Timeout > 0 && o.at >= c.rtoStart && o.isPersistent()
}

func (c *conn) recordOversizedResponse(err DeliveryError, psn hw.PSN, now time.Duration) {
	if age := ibproto.SubPSN(c.expectedPSN, psn); err.SGID != c.localGID || age <= 0 || age > hca.Limits.MaxMessageSize/c.mtu {
		return
	}
	if c.oversizedResponse == nil {
		c.oversizedResponse = new(oversizedPacket)
	}
	c.oversizedResponse.record(err, psn, now, now-c.oversizedResponse.at > maxRTO)
}

// rejectOversizedRead fails the QP and returns true if the response to the duplicate read
// psn keeps failing with EMSGSIZE. The requester would otherwise see only a timeout.
func (c *conn) rejectOversizedRead(psn hw.PSN) bool {
	o := c.oversizedResponse
	if o == nil || o.psn != psn || !o.isPersistent() {
		return false
	}
	c.sendFatalNAK(psn, hw.RemoteOperationError, reasonResponseOversized)
	c.qp.Fail(hw.EventQPFatal, fmt.Errorf("the read response with PSN %#x cannot be sent: %w", psn, c.explainOversized(o)))
	return true
}

func (c *conn) explainOversized(o *oversizedPacket) error {
	return fmt.Errorf("%w: the QP's MTU of %d requires a link MTU of %d", o.err, c.mtu, c.mtu+wireutil.RoCEOverhead)
}
