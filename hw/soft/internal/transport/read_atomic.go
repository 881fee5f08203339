package transport

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A response is the unsent remainder of the response to a read or an atomic.
type response struct {
	psn         hw.PSN
	msn         uint32
	source      hw.Remote
	remaining   uint32 // bytes
	started     bool   // the first packet has been sent
	isDuplicate bool   // the request was a duplicate
	isAtomic    bool
	original    uint64 // the atomic's result
}

// executeReadOrAtomic is execute for a read or an atomic.
func (c *conn) executeReadOrAtomic(h *wire.Header) hw.Status {
	qp, op := c.qp, wireutil.OperationOf(h.Opcode)
	r := response{psn: h.PSN, msn: c.msn + 1, isAtomic: op.IsAtomic(), source: h.Remote, remaining: h.DMALen}
	if r.isAtomic {
		r.remaining = 8
	}
	if c.responses.Len() >= qp.Attr.ResponderResources {
		return c.reject(reasonTooManyReads, fmt.Errorf("too many reads and atomics in flight: %d, but ResponderResources is %d",
			c.responses.Len()+1, qp.Attr.ResponderResources))
	}
	if int(r.remaining) > hca.Limits.MaxMessageSize {
		return c.reject(reasonReadLength, fmt.Errorf("a read of %d bytes, expected at most %d", r.remaining, hca.Limits.MaxMessageSize))
	}
	region, target, violation := qp.ResolveTarget(op, r.source, r.remaining)
	if violation != hca.NoViolation {
		return c.rejectAccess(op, r.source, r.remaining, violation)
	}
	if r.isAtomic {
		if !region.TryAccess(func() { r.original = hca.ExecuteAtomic(op, target, h.Operand, h.Compare) }) {
			return c.rejectAccess(op, r.source, r.remaining, hca.MemoryFault)
		}
		if c.atomicResults.Len() == qp.Attr.ResponderResources {
			c.atomicResults.Drop()
		}
		c.atomicResults.Push(r)
	}
	c.msn, c.expectedPSN = r.msn, ibproto.AddPSN(c.expectedPSN, c.packetCountOf(&r))
	c.startResponse(r)
	return hw.Success
}

func (c *conn) packetCountOf(r *response) int {
	return ibproto.PacketCount(int(r.remaining), hw.MTU(c.mtu))
}

// receiveDuplicate processes a request that has been executed before. A read is executed
// again, an atomic gets its saved result, and a send or write is only acknowledged.
func (c *conn) receiveDuplicate(h *wire.Header) {
	c.port.hca.Counters.Duplicates++
	switch op := wireutil.OperationOf(h.Opcode); {
	case op == hw.OpRead:
		r := response{psn: h.PSN, msn: c.msn, source: h.Remote, remaining: h.DMALen, isDuplicate: true}
		if c.packetCountOf(&r) <= ibproto.SubPSN(c.expectedPSN, h.PSN) && !c.rejectOversizedRead(h.PSN) {
			c.resendResponse(r)
		}
	case op.IsAtomic():
		for i := range c.atomicResults.Len() {
			if r := c.atomicResults.At(i); r.psn == h.PSN {
				c.resendResponse(*r)
				return
			}
		}
	case h.AckRequest && c.pendingACK == noACK:
		c.scheduleACK(wire.ACK)
	default:
		c.scheduleDelayedACK()
	}
}

// resendResponse starts r for a duplicate request. It discards the queued responses that
// end after r.psn, since the requester retransmits their requests too.
func (c *conn) resendResponse(r response) {
	for range c.responses.Len() {
		if queued := c.responses.Pop(); ibproto.SubPSN(r.psn, queued.psn) >= c.packetCountOf(&queued) {
			c.responses.Push(queued)
		}
	}
	if c.responses.Len() < c.qp.Attr.ResponderResources {
		c.startResponse(r)
	}
}

// startResponse sends up to maxReadChunk packets of r if no other response is queued,
// and queues the remainder.
func (c *conn) startResponse(r response) {
	if c.responses.Len() == 0 && c.sendResponse(&r, maxReadChunk) {
		return
	}
	c.responses.Push(r)
	c.scheduleResponses()
}

// sendResponse sends up to maxPackets packets of r, and reports whether r has been
// completely sent or has failed.
func (c *conn) sendResponse(r *response, maxPackets int) (done bool) {
	if r.isAtomic {
		h := c.initHeader(wire.AtomicAcknowledge, r.psn)
		h.Syndrome, h.MSN, h.Original = wire.ACK, r.msn, r.original
		c.port.send(c.route, 0)
		return true
	}

	// The region may have been deregistered since the request was first executed.
	region, data, violation := c.qp.ResolveTarget(hw.OpRead, r.source, r.remaining)
	if violation != hca.NoViolation {
		c.failResponse(r, violation)
		return true
	}
	for ; maxPackets > 0 && !done; maxPackets-- {
		length := min(len(data), c.mtu)
		payload := data[:length]
		if region.MayFault() {
			if payload = c.port.staging[:length]; !region.Copy(payload, data[:length]) {
				c.failResponse(r, hca.MemoryFault)
				return true
			}
		}
		done = length == len(data)
		h := c.initHeader(wireutil.ReadResponseOpcode(!r.started, done), r.psn)
		h.Syndrome, h.MSN = wire.ACK, r.msn
		c.port.sendPayload(c.route, payload)
		data = data[length:]
		r.psn, r.source, r.remaining, r.started = ibproto.AddPSN(r.psn, 1), r.source.Add(length), r.remaining-uint32(length), true
	}
	return done
}

// failResponse sends a NAK instead of the remainder of r. A duplicate request does not
// fail the QP, since it may arrive long after the read has completed.
func (c *conn) failResponse(r *response, violation hca.Violation) {
	c.sendFatalNAK(r.psn, violation.Status(), nakReason(violation))
	if !r.isDuplicate {
		_ = c.qp.RejectAccess(hw.OpRead, r.source, r.remaining, violation) // The NAK has reported that status.
	}
}
