package transport

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
)

// receiveResponse processes an ACK, a NAK, or the response to a read or atomic. Each
// also acknowledges every packet before its own PSN.
func (c *conn) receiveResponse(h *wire.Header, payload []byte) {
	index := c.indexOf(h.PSN)
	if index < c.unacked || index >= c.sentEnd { // The response is stale, or matches no packet.
		c.recordPSNMismatch(h, index)
		return
	}
	hasData := wireutil.KindOf(h.Opcode) != wireutil.KindAck
	ackedEnd := index
	if !hasData && wireutil.IsACK(h.Syndrome) {
		ackedEnd++
	}
	switch {
	case !c.acknowledge(ackedEnd):
		c.port.hca.Counters.OutOfOrder++
		c.handleLoss()
	case hasData:
		c.receiveReadOrAtomicResponse(h, payload)
	case wireutil.IsACK(h.Syndrome):
	case wireutil.IsRNRNAK(h.Syndrome):
		c.handleRNRNAK(wireutil.RNRTimerOf(h.Syndrome))
	case h.Syndrome == wire.NAKSequence:
		c.handleLoss()
	default:
		c.qp.FailSend(wireutil.StatusOf(h.Syndrome), c.explainNAK(h))
	}
}

// acknowledge completes the sends and writes before end. If it reaches a read or atomic,
// whose response must then have been lost, it stops and returns false.
func (c *conn) acknowledge(end packetIndex) bool {
	reached := c.unacked
	for i := 0; reached < end && !c.requests.At(i).isReadOrAtomic; i++ {
		reached = min(end, c.requests.At(i).end)
	}
	c.advanceUnacked(reached)
	return reached == end
}

// receiveReadOrAtomicResponse stores the response for c.unacked in the oldest request.
func (c *conn) receiveReadOrAtomicResponse(h *wire.Header, payload []byte) {
	qp, req := c.qp, c.requests.At(0)
	r := qp.Reread(qp.Oldest())
	offset, length := c.payloadRange(req, c.unacked, r.Length)
	var stored bool
	switch isAtomic := wireutil.KindOf(h.Opcode) == wireutil.KindAtomicAck; {
	case r.Status != hw.Success:
		c.failInvalidRequest(r)
		return
	case isAtomic && r.Op.IsAtomic():
		stored = r.ScatterAtomic(h.Original)
	case isAtomic || r.Op != hw.OpRead:
		qp.FailSend(hw.BadResponse, fmt.Errorf("the %v packet with PSN %#x is not a response to a %v", h.Opcode, h.PSN, r.Op))
		return
	case len(payload) != int(length):
		qp.FailSend(hw.BadResponse, c.reportMTUMismatch(h, len(payload), int(length)))
		return
	default:
		stored = r.Scatter(payload, offset)
	}
	if !stored {
		qp.FailSendOnFault()
		return
	}
	if c.unacked+1 == c.chunkEnd(req, c.unacked) && c.unacked < c.next {
		c.inflightReads--
	}
	c.advanceUnacked(c.unacked + 1)
}

// advanceUnacked sets c.unacked to end, and completes the requests before it.
func (c *conn) advanceUnacked(end packetIndex) {
	if end == c.unacked {
		return
	}
	now := c.port.time()
	c.window.grow(int(end - c.unacked))
	c.rtt.recordACK(end, now)
	c.unacked, c.retryCount, c.rnrRetryCount = end, 0, 0
	c.recordProgress(now)
	c.setSending(end < c.sentEnd)

	oldest := c.qp.Oldest()
	for ; c.requests.Len() > 0 && c.requests.At(0).end <= end; oldest++ {
		if req := c.requests.At(0); req.target.end != 0 {
			c.verifiedExtent(req.isReadOrAtomic).extend(req.target)
		}
		c.requests.Drop()
	}
	if c.next < end { // Packets that were to be retransmitted have been acknowledged.
		c.rewind(oldest)
	}
	c.qp.Complete(oldest)
	if c.qp.HasStartedSends() {
		c.qp.Schedule()
	}
}

// rewind makes c.unacked, which lies in the request oldest, the next packet to send.
func (c *conn) rewind(oldest hca.Seq) {
	c.next, c.ackRequestEnd, c.inflightReads = c.unacked, c.unacked, 0
	c.qp.Rewind(oldest)
}
