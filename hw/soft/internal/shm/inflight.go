package shm

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/ring"
)

// An inflightBatch is a batch that the peer has not acknowledged. Its packets belong to
// consecutive requests. Only the first packet can start within a request, and only the last
// can stop within one, or be a read or atomic.
type inflightBatch struct {
	conn        *conn // nil for datagrams, which complete when sent
	header      *batchHeader
	response    []byte // where the responder writes the result of a read or atomic
	end         ring.Position
	epoch       uint32
	first       hca.Seq // of the first packet
	next        hca.Seq // one past the last request that the batch completes
	offset      uint32  // of the first packet in its request
	psn         hw.PSN
	packetCount uint8
}

// recordAck records that the peer has consumed the ring up to position.
func (s *session) recordAck(position ring.Position) {
	if position.Reached(s.acked) {
		s.acked = position
	}
}

// isOldestAcked reports whether the peer has consumed the oldest in-flight batch.
func (s *session) isOldestAcked() bool {
	return s.inflight.Len() > 0 && s.acked.Reached(s.inflight.At(0).end)
}

// completeAcked completes the acknowledged batches, and reports whether there were any.
func (s *session) completeAcked() bool {
	if !s.isOldestAcked() {
		return false
	}
	nakCount := s.theirs.nakCount.Load()
	for s.isOldestAcked() {
		batch := s.inflight.At(0)
		var syndrome ackSyndrome
		// Comparing the counts avoids reading each header, whose cache line the peer owns.
		if nakCount != s.seenNAKCount {
			if syndrome = batch.header.ackSyndrome(); syndrome.outcome != accepted {
				s.seenNAKCount++
			}
		}
		if batch.conn != nil && batch.epoch == batch.conn.epoch {
			batch.conn.completeBatch(batch, syndrome)
		}
		s.out.Free(batch.end)
		s.inflight.Drop()
	}

	s.stalledFor = 0
	for s.blockedConns.Len() > 0 {
		c := s.blockedConns.Pop()
		// A QP that only waited behind others for ring space must not time out.
		c.isBlocked, c.progressed = false, c.progressed || c.inflightCount == 0 && !c.wasDropped
		c.qp.Schedule()
	}
	return true
}

// completeBatch handles the acknowledgement of batch.
func (c *conn) completeBatch(batch *inflightBatch, syndrome ackSyndrome) {
	c.inflightCount--
	if c.link.tap != nil {
		c.outbound.emitResponses(syndrome)
	}
	if syndrome.outcome != accepted {
		c.handleNAK(batch, syndrome)
		return
	}
	c.progressed, c.wasDropped, c.rnrRetries, c.missingSince = true, false, 0, 0
	if batch.response != nil {
		// A read or atomic is the only packet of its batch.
		r := c.qp.Reread(batch.first)
		if r.Status != hw.Success {
			c.qp.FailSend(r.Status, nil)
			return
		}
		if !r.Scatter(batch.response, batch.offset) {
			c.qp.FailSendOnFault()
			return
		}
	}
	c.qp.Complete(batch.next)
	if c.draining && c.inflightCount == 0 {
		c.draining = false
		c.qp.Schedule()
	}
}

// handleNAK handles a batch that the responder did not accept in full. The responder drops
// all later batches, whose PSNs are out of sequence, so transmission restarts at the first
// packet that was not accepted.
func (c *conn) handleNAK(batch *inflightBatch, syndrome ackSyndrome) {
	qp := c.qp
	if qp.Type != hw.RC || syndrome.acceptedCount >= batch.packetCount || syndrome.outcome > rejected {
		c.cancelInflight()
		qp.FailSend(hw.BadResponse, fmt.Errorf("NAK with outcome %d after %d of %d packets", syndrome.outcome, syndrome.acceptedCount, batch.packetCount))
		return
	}
	failedSeq := batch.first + hca.Seq(syndrome.acceptedCount)
	qp.Complete(failedSeq)
	if syndrome.outcome == rejected {
		qp.FailSend(syndrome.status(), syndrome.violation.Explain(hca.RequiredAccess(qp.Reread(failedSeq).Op)))
		return
	}
	if syndrome.outcome != dropped || syndrome.detail != noSuchQP {
		c.missingSince = 0
	} else if c.failIfMissing(errNoSuchQP) {
		return
	}

	c.invalidateInflight()
	qp.Rewind(failedSeq)
	c.link.hca.Counters.Retransmits += uint64(c.sentPacketCount - batch.psn - hw.PSN(syndrome.acceptedCount))
	c.sentPacketCount, c.offset = batch.psn+hw.PSN(syndrome.acceptedCount), batch.offset
	if syndrome.acceptedCount > 0 {
		c.offset, c.progressed, c.rnrRetries = 0, true, 0
	}
	delay := retransmitDelay
	if c.wasDropped = syndrome.outcome == dropped; !c.wasDropped {
		if qp.Attr.RNRRetries != hw.RNRForever && c.rnrRetries == qp.Attr.RNRRetries {
			qp.FailSend(hw.RNRRetryExceeded, fmt.Errorf("the peer posted no receive within %d retries", c.rnrRetries))
			return
		}
		c.rnrRetries++
		c.progressed, delay = true, syndrome.timer().Delay()
	}
	c.link.hca.StartTimer(&c.retransmitTimer, delay)
}
