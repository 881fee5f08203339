package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A packetIndex is the offset of a PSN from the QP's SendPSN. Unlike a PSN, it never wraps.
type packetIndex int64

// requester is the send side of a QP.
//
//	unacked ≤ next ≤ sentEnd ≤ assignedEnd
type requester struct {
	requests      fifo.Queue[request] // starts at the QP's oldest request
	unacked       packetIndex         // first unacknowledged packet
	next          packetIndex         // next packet to send or retransmit
	sentEnd       packetIndex         // first packet that was never sent
	assignedEnd   packetIndex         // first packet that belongs to no request
	ackRequestEnd packetIndex         // follows the last packet that had AckRequest set
	inflightReads int                 // read and atomic request packets without a complete response

	readable, writable extent // see verifiedExtent

	sending    bool // unacked < sentEnd; counted in port.senderCount
	windowSize int  // window.effectiveSize during the current Transmit
	window     window
	rtt        rttEstimator

	timer           hca.Timer     // retransmission timeout, or RNR delay if inRNRDelay
	inRNRDelay      bool          // nothing is sent until timer fires
	progressAt      time.Duration // last progress, or start of sending after an idle period
	rtoStart        time.Duration // progressAt, or the last retransmission if later
	ackTimeoutStart time.Duration // progressAt, or the last increment of retryCount if later
	retransmitFrom  packetIndex   // unacked at the last retransmission
	retransmitAt    time.Duration
	retryCount      int
	rnrRetryCount   int
}

// A request is the packet range of a work request.
type request struct {
	first, end     packetIndex
	isReadOrAtomic bool
	split          bool   // sent as single-packet messages: see shouldSplit
	target         extent // zero unless the request is a multi-packet OpWrite or OpRead
}

func (c *conn) psnOf(index packetIndex) hw.PSN { return ibproto.AddPSN(c.qp.Attr.SendPSN, int(index)) }

// indexOf returns the index of psn that is nearest to c.unacked.
func (c *conn) indexOf(psn hw.PSN) packetIndex {
	return c.unacked + packetIndex(ibproto.SubPSN(psn, c.psnOf(c.unacked)))
}

// transmitReliable sends RC packets until the window is full, packetBudget is used up,
// or no request remains. A request with a local error fails once it is the oldest.
func (c *conn) transmitReliable() {
	if c.inRNRDelay {
		return
	}
	qp := c.qp
	c.windowSize = c.window.effectiveSize(c.port.senderCount)
	r := qp.Peek()
	for budget := packetBudget; r != nil; budget-- {
		if r.Status != hw.Success {
			if qp.Cursor() == qp.Oldest() {
				c.failInvalidRequest(r)
				return
			}
			break
		}
		if budget == 0 {
			qp.Schedule()
			break
		}
		req := c.requestAtCursor(r)
		if sent, faulted := c.sendNextPacket(r, req); faulted && qp.Cursor() == qp.Oldest() {
			qp.FailSendOnFault()
			return
		} else if !sent {
			break // An acknowledgement will schedule the QP.
		}
		if c.next == req.end {
			qp.Advance(1)
			r = qp.Peek()
		}
	}
	if !c.sending && c.unacked < c.sentEnd {
		c.setSending(true)
		c.recordProgress(c.port.time())
	}
	c.armTimer()
}

// failInvalidRequest fails the oldest request, r, with r.Status.
func (c *conn) failInvalidRequest(r *hca.Request) {
	var cause error // FailSend finds the cause of a protection error.
	switch {
	case r.Status == hw.LocalLengthError:
		cause = fmt.Errorf("a UD message supports at most the port's MTU, %d bytes", c.mtu)
	case r.Status != hw.LocalQPOperationError:
	case r.DataLayout == format.Malformed:
		cause = errors.New("the WQE is malformed")
	case !c.qp.Type.Supports(r.Op):
		cause = fmt.Errorf("a %v QP does not support %v", c.qp.Type, r.Op)
	default:
		cause = fmt.Errorf("InitiatorDepth is %d, expected at least 1", c.qp.Attr.InitiatorDepth)
	}
	c.qp.FailSend(r.Status, cause)
}

func (c *conn) setSending(sending bool) {
	switch {
	case sending == c.sending:
	case sending:
		c.port.senderCount++
	default:
		c.port.senderCount--
	}
	c.sending = sending
}

// requestAtCursor returns the packet range of r, and assigns one if r is new.
func (c *conn) requestAtCursor(r *hca.Request) *request {
	i := int(c.qp.Cursor() - c.qp.Oldest())
	if i == c.requests.Len() {
		packetCount, req := ibproto.PacketCount(int(r.Length), hw.MTU(c.mtu)), c.requests.Add()
		*req = request{first: c.assignedEnd, end: c.assignedEnd + packetIndex(packetCount), isReadOrAtomic: r.Op.IsReadOrAtomic()}
		if c.assignedEnd = req.end; packetCount > 1 && (r.Op == hw.OpWrite || r.Op == hw.OpRead) {
			req.target = extentOf(r)
			req.split = c.shouldSplit(req)
		}
	}
	return c.requests.At(i)
}

// sendNextPacket sends the packet of r at c.next. It sends nothing if the window,
// InitiatorDepth or a fence blocks the packet, or if the memory of r faulted.
func (c *conn) sendNextPacket(r *hca.Request, req *request) (sent, faulted bool) {
	index, end := c.next, c.next+1
	if req.isReadOrAtomic {
		end = c.chunkEnd(req, index)
	}
	switch {
	case index > c.unacked && int(end-c.unacked) > c.windowSize,
		req.isReadOrAtomic && c.inflightReads >= c.qp.Attr.InitiatorDepth,
		r.Flags&hw.Fence != 0 && c.inflightReads > 0 && index == req.first:
		return false, false
	}

	offset, length := c.payloadRange(req, index, r.Length)
	ackRequest := req.isReadOrAtomic || c.shouldRequestACK(r, req, end)
	switch {
	case req.isReadOrAtomic:
		c.inflightReads++
		c.sendReadOrAtomic(r, offset, min(r.Length-offset, length*uint32(end-index)))
	case req.split:
		faulted = !c.sendSplitWrite(r, offset, length, ackRequest)
	default:
		faulted = !c.sendData(r, offset, length, ackRequest)
	}
	if faulted {
		return false, true
	}

	if ackRequest {
		c.ackRequestEnd = end
	}
	if index < c.sentEnd {
		c.port.hca.Counters.Retransmits++
	} else if ackRequest && !c.rtt.sampling {
		c.rtt.startSample(index, c.port.time())
	}
	c.next, c.sentEnd = end, max(c.sentEnd, end)
	return true, false
}

// chunkEnd returns the end of the chunk of a read that contains index. Each chunk is one
// read request on the wire. Chunk boundaries are fixed, so that a retransmitted request
// lies within the original one.
func (c *conn) chunkEnd(req *request, index packetIndex) packetIndex {
	if req.split {
		return index + 1
	}
	chunkSize := packetIndex(c.window.readChunkSize())
	return min(index+chunkSize-(index-req.first)%chunkSize, req.end)
}

// shouldRequestACK reports whether the packet before end sets AckRequest. An ACK costs
// the peer a system call, so one is requested only for a signaled request and to keep the
// window open; dpeng sends a delayed ACK for other packets. Other stacks need not, so
// every message to them requests one.
func (c *conn) shouldRequestACK(r *hca.Request, req *request, end packetIndex) bool {
	if end == req.end && (r.Flags&hw.Unsignaled == 0 || c.peerLID == 0) {
		return true
	}
	return int(end-c.ackRequestEnd) >= c.windowSize/4 || int(end-c.unacked) >= c.windowSize
}

// sendData sends length bytes of a send or write from offset on, as packet c.next. It
// returns false, and sends nothing, if the memory of r faulted.
func (c *conn) sendData(r *hca.Request, offset, length uint32, ackRequest bool) bool {
	last := offset+length == r.Length
	h := c.initHeader(wireutil.RequestOpcode(c.qp.Type, r.Op, offset == 0, last), c.psnOf(c.next))
	h.AckRequest = ackRequest
	h.Solicited = last && r.Flags&hw.Solicited != 0 && r.Op != hw.OpWrite
	h.Remote, h.DMALen, h.Imm = r.Remote, r.Length, r.Imm
	return c.sendRange(r, offset, length)
}

// sendSplitWrite is sendData for a write that is sent as single-packet messages.
func (c *conn) sendSplitWrite(r *hca.Request, offset, length uint32, ackRequest bool) bool {
	h := c.initHeader(wireutil.RequestOpcode(hw.RC, hw.OpWrite, true, true), c.psnOf(c.next))
	h.AckRequest, h.Remote, h.DMALen = ackRequest, r.Remote.Add(int(offset)), length
	return c.sendRange(r, offset, length)
}

// sendRange is sendData once port.out has been set.
func (c *conn) sendRange(r *hca.Request, offset, length uint32) bool {
	switch p := c.port; {
	case r.Contiguous() && !r.Region.MayFault():
		p.sendPayload(c.route, r.Mem[offset:][:length])
	case !mayFault(r, offset, length):
		r.Gather(p.send(c.route, int(length)), offset)
	case r.Gather(p.staging[:length], offset):
		p.sendPayload(c.route, p.staging[:length])
	default:
		return false
	}
	return true
}

// mayFault reports whether any of the length bytes of r from offset on may fault.
func mayFault(r *hca.Request, offset, length uint32) bool {
	for end := offset + length; offset < end; {
		sge := r.SGEAt(offset)
		if sge.Region.MayFault() {
			return true
		}
		offset += uint32(len(sge.Mem))
	}
	return false
}

// sendReadOrAtomic sends an atomic, or a request for length bytes of a read from offset on.
func (c *conn) sendReadOrAtomic(r *hca.Request, offset, length uint32) {
	h := c.initHeader(wireutil.RequestOpcode(hw.RC, r.Op, true, true), c.psnOf(c.next))
	h.AckRequest = true
	h.Remote, h.DMALen = r.Remote.Add(int(offset)), length
	h.Operand, h.Compare = r.Operand, r.Compare
	c.port.send(c.route, 0)
}
