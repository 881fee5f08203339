package transport

import (
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

const (
	// noACK is the value of responder.pendingACK when nothing is pending. As a syndrome
	// it is an ACK with zero credits, which this responder never sends.
	noACK wire.Syndrome = 0
	// ackDelay is the maximum delay of an ACK that no packet requested. It is well
	// below minRTO.
	ackDelay = 500 * time.Microsecond
)

// scheduleACK queues an ACK for all executed packets, or a NAK for expectedPSN, until
// the end of the poll.
func (c *conn) scheduleACK(syndrome wire.Syndrome) {
	c.pendingACK = syndrome
	c.scheduleResponses()
}

// scheduleResponses makes the port call sendResponses at the end of the poll.
func (c *conn) scheduleResponses() {
	if !c.inResponders {
		c.inResponders = true
		c.port.responders.Push(c)
	}
}

// scheduleDelayedACK sends an ACK within ackDelay, unless another one is sent first.
func (c *conn) scheduleDelayedACK() {
	c.needsDelayedACK = true
	if p := c.port; !c.inDelayedACKs {
		c.inDelayedACKs = true
		if p.delayedACKs = append(p.delayedACKs, c); !p.ackTimer.Running() {
			p.hca.StartTimer(&p.ackTimer, ackDelay)
		}
	}
}

func (p *Port) sendDelayedACKs() {
	for _, c := range p.delayedACKs {
		if c.inDelayedACKs = false; c.needsDelayedACK && c.pendingACK == noACK {
			c.pendingACK = wire.ACK
			c.sendResponses()
		}
	}
	clear(p.delayedACKs)
	p.delayedACKs = p.delayedACKs[:0]
	p.hca.StopTimer(&p.ackTimer)
	p.flush()
}

// sendResponses sends up to packetBudget packets of the oldest queued response. It
// sends pendingACK once the queue is empty, since responses must be in PSN order.
func (c *conn) sendResponses() {
	if c.isDetached() {
		return
	}
	if c.responses.Len() > 0 && c.sendResponse(c.responses.At(0), packetBudget) {
		c.responses.Drop()
	}
	switch {
	case c.isDetached():
	case c.responses.Len() > 0:
		c.scheduleResponses()
	case c.pendingACK != noACK:
		c.sendPendingACK()
	}
}

// sendPendingACK sends pendingACK, or an ACK if it is noACK.
func (c *conn) sendPendingACK() {
	if c.pendingACK == noACK || c.pendingACK == wire.ACK {
		c.sendACK(ibproto.AddPSN(c.expectedPSN, -1), wire.ACK, c.msn)
	} else {
		c.sendACK(c.expectedPSN, c.pendingACK, c.msn)
	}
	c.pendingACK, c.needsDelayedACK = noACK, false
}

func (c *conn) sendACK(psn hw.PSN, syndrome wire.Syndrome, msn uint32) {
	h := c.initHeader(wire.Acknowledge, psn)
	h.Syndrome, h.MSN = syndrome, msn
	c.port.send(c.route, 0)
}
