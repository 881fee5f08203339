package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/memutil"
)

// Transmit implements [hca.Transport].
func (c *conn) Transmit() {
	if c.isBlocked || c.retransmitTimer.Running() || c.sendSingle() {
		return
	}
	qp := c.qp
	budget := maxBatchBytes
	for r := qp.Peek(); r != nil; {
		if budget <= 0 {
			qp.Schedule()
			return
		}
		if r.Status != hw.Success {
			c.failWhenDrained(r.Status, nil)
			return
		}
		s := c.session
		if s == nil || s.successor != nil || qp.Type == hw.UD {
			if s = c.findSession(r); s == nil {
				r = c.handleAbsentPort()
				continue
			}
		}

		var target *importedRegion
		if !r.Op.IsSend() {
			target = c.findDirectTarget(s, r)
		}
		// Direct access must not overtake earlier requests. A write after a send goes
		// through the ring by reference instead, which also needs one copy.
		if r.Flags&hw.Fence != 0 || target != nil && (r.Op.IsReadOrAtomic() || !c.twoSidedInFlight()) {
			if c.mustDrain() {
				return
			}
		}
		if target != nil && c.inflightCount == 0 {
			r = c.accessDirectly(s, target, r, &budget)
		} else if buffer := s.out.Reserve(); buffer != nil {
			r = c.sendBatch(s, buffer, r, &budget)
		} else {
			r = c.handleFullRing(s)
		}
	}
}

// failWhenDrained fails the request at the cursor if no batch is in flight. Otherwise
// Transmit is called again once those batches have completed.
func (c *conn) failWhenDrained(status hw.Status, cause error) {
	if !c.mustDrain() {
		c.offset = 0
		c.qp.FailSend(status, cause)
	}
}

// mustDrain reports whether batches are in flight, and if so arranges for Transmit to be
// called when they have completed.
func (c *conn) mustDrain() bool {
	c.draining = c.inflightCount > 0
	return c.draining
}

// twoSidedInFlight reports whether a request that consumes a receive is in flight:
// Oldest < twoSidedEnd ≤ Cursor, with wraparound.
func (c *conn) twoSidedInFlight() bool {
	oldest := c.qp.Oldest()
	return c.twoSidedEnd-oldest-1 < c.qp.Cursor()-oldest
}

// handleAbsentPort handles a request for an absent port, and returns the next request to
// execute.
func (c *conn) handleAbsentPort() *hca.Request {
	if c.qp.Type != hw.RC {
		return c.dropRequest()
	}
	if errors.Is(c.link.dialErr, unix.ECONNREFUSED) && c.failIfMissing(errNoSuchPort) {
		return nil
	}
	c.wasDropped = true
	c.startACKTimer()
	c.link.hca.StartTimer(&c.retransmitTimer, retransmitDelay)
	return nil
}

// handleFullRing handles a request that finds the ring full, and returns the next request
// to execute.
func (c *conn) handleFullRing(s *session) *hca.Request {
	if c.qp.Type != hw.RC && s.stalledFor >= c.dropTimeout() && c.inflightCount == 0 {
		return c.dropRequest()
	}
	c.isBlocked = true
	s.blockedConns.Push(c)
	c.startACKTimer()
	return nil
}

// dropRequest discards the UC or UD request at the cursor, and returns the next request.
func (c *conn) dropRequest() *hca.Request {
	c.offset = 0
	c.qp.Advance(1)
	c.qp.Complete(c.qp.Cursor())
	return c.qp.Peek()
}

// sendBatch encodes r, and the requests that may follow it, into buffer and publishes them.
// It returns the next request to execute.
func (c *conn) sendBatch(s *session, buffer []byte, r *hca.Request, budget *int) *hca.Request {
	qp := c.qp
	first, offset := qp.Cursor(), c.offset
	var response []byte
	dest := qp.Attr.DestQPN
	if qp.Type == hw.UD {
		dest = r.Dest.QPN
	}

	used, packets := batchHeaderSize, 0
	for more := true; more; {
		if n, size := c.encodeSends(s, buffer[used:], r, maxBatchPackets-packets, budget); n > 0 {
			used, packets = used+size, packets+n
		} else {
			if packets > 0 {
				prefetchForWrite(buffer[used:])
			}
			size, length := c.encodePacket(s, buffer[used:], r)
			if size == 0 && packets == 0 {
				c.failWhenDrained(hw.LocalProtectionError, hca.MemoryFault.Explain(0))
				return nil
			} else if size == 0 {
				break // The next batch starts with the request that faults.
			}
			if r.Op.IsReadOrAtomic() {
				response, more = findResponseBuffer(buffer[used:], r.Op, length), false
			}
			used, packets, *budget = used+size, packets+1, *budget-int(length)
			if c.offset += length; c.offset < r.Length {
				break
			}
			c.offset = 0
			if qp.Advance(1); r.Op.IsSend() || r.Op == hw.OpWriteImm {
				c.twoSidedEnd = qp.Cursor()
			}
		}
		r = qp.Peek()
		more = more && r != nil && packets < maxBatchPackets && *budget > 0 && c.canAppend(s, r, dest, len(buffer)-used)
	}

	batch := c.publishBatch(s, buffer[:used], dest, first, packets)
	batch.offset, batch.response = offset, response
	return r
}

// publishBatch publishes record, which holds the requests from first on, and returns its
// in-flight entry.
func (c *conn) publishBatch(s *session, record []byte, dest hw.QPN, first hca.Seq, packets int) *inflightBatch {
	qp, header := c.qp, memutil.View[batchHeader](record)
	header.put(qp.Type, dest, qp.WireNum(), packets, qp.Attr.SendPSN+c.sentPacketCount, s.in.Position())
	if t := s.link.tap; t != nil {
		t.captureOutbound(c, s, record)
	}
	end := s.out.Publish(len(record))
	s.wakePeerIfSleeping()
	s.link.hca.Prefetcher.Set(&s.out)

	batch := s.inflight.Add()
	batch.conn, batch.header, batch.end, batch.epoch = c, header, end, c.epoch
	batch.first, batch.next, batch.psn, batch.packetCount = first, qp.Cursor(), c.sentPacketCount, uint8(packets)
	c.sentPacketCount += hw.PSN(packets)
	s.link.hca.Counters.PacketsSent += uint64(packets)
	if qp.Type == hw.UD {
		batch.conn, c.progressed = nil, true
		qp.Complete(batch.next)
	} else {
		c.inflightCount++
		c.startACKTimer()
	}
	return batch
}

// canAppend reports whether r can be added to a batch that has freeBytes left.
func (c *conn) canAppend(s *session, r *hca.Request, dest hw.QPN, freeBytes int) bool {
	if r.Status != hw.Success || r.Op.IsReadOrAtomic() || r.Flags&hw.Fence != 0 {
		return false
	}
	if c.qp.Type == hw.UD {
		return r.Dest.QPN == dest && r.Dest.DLID == s.lid && freeBytes >= maxHeadersSize+int(r.Length)
	}
	return freeBytes >= maxHeadersSize+maxInRingBytes
}
