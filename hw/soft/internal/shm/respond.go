package shm

import (
	"cmp"
	"errors"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/memcopy"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// respond executes the batch in record, and returns its packet count.
func (s *session) respond(record []byte) (packets int, err error) {
	if len(record) < batchHeaderSize {
		return 0, newProtocolError("a record has %d bytes, expected at least %d", len(record), batchHeaderSize)
	}
	header := memutil.View[batchHeader](record)
	typ, dest := header.dest()
	src, packets := header.source()
	s.recordAck(header.ack)

	counters := &s.link.hca.Counters
	counters.PacketsReceived += uint64(packets)

	syndrome := ackSyndrome{outcome: dropped}
	if c := s.findReceiver(typ, dest, src, header.psn); c == nil {
		if counters.NoQP += uint64(packets); dest > hw.GSIQPN && s.link.hca.QP(dest) == nil {
			syndrome.detail = noSuchQP
		}
	} else if packets == 1 && c.receiveSingle(record[batchHeaderSize:]) {
		return 1, nil
	} else if syndrome, err = c.executeBatch(s, header, record[batchHeaderSize:], src, packets); err != nil {
		return 0, err
	}
	if typ == hw.RC && syndrome.outcome != accepted {
		header.setSyndrome(syndrome)
		s.ours.nakCount.StoreRelease(s.ours.nakCount.Load() + 1)
	}
	return max(packets, 1), nil
}

// findReceiver returns the conn that expects a batch with the given header fields, or nil.
func (s *session) findReceiver(typ hw.QPType, dest, src hw.QPN, psn hw.PSN) *conn {
	qp := s.link.hca.LookupQP(dest)
	if qp == nil || qp.Type != typ {
		return nil
	}
	c, _ := qp.Transport.(*conn)
	switch {
	case c == nil || c.link != s.link:
		return nil
	case typ == hw.UD:
		return c
	case qp.Attr.DestQPN != src || qp.Attr.Path.DLID != s.lid:
		return nil
	case psn != c.expectedPSN&mask24:
		if typ == hw.RC {
			return nil
		}
		c.expectedPSN, c.inSend, c.inWrite = psn, false, false // UC resynchronizes at the next message.
	}
	if c.grantSession != s {
		if !c.publishGrant(s) {
			return nil
		}
		qp.MarkEstablished()
	}
	return c
}

// executeBatch executes the packets of a batch. On RC it stops at the first that is not
// accepted.
func (c *conn) executeBatch(s *session, header *batchHeader, rest []byte, src hw.QPN, packets int) (ackSyndrome, error) {
	var p packet
	for i := 0; i < packets; i++ {
		if c.startsWithSend(rest) {
			if n, size := c.receiveSends(s, header, rest, packets-i); n > 0 {
				i, rest = i+n-1, rest[size:]
				continue
			}
		}
		size := len(rest)
		if rest = p.parse(s, c.qp.Type, rest); rest == nil {
			return ackSyndrome{}, newProtocolError("packet %d of %d for %v QP %#x is malformed: its header is %#x (%v of %d bytes), and %d bytes of the record remain",
				i+1, packets, c.qp.Type, c.qp.Num, uint64(p.packetHeader), p.op(), p.length(), size)
		}
		var syndrome ackSyndrome
		switch {
		case p.has(byReference) && p.source == nil && header.isCanceled():
			syndrome.outcome = dropped
		case p.has(byReference) && p.source == nil:
			syndrome = newRejectNAK(hw.LocalProtectionError)
		case c.qp.Type == hw.UD:
			c.receiveDatagram(&p, s.lid, src)
		case p.op().IsSend():
			syndrome = c.executeSend(&p, header)
		default:
			syndrome = c.executeOneSided(s, &p, header)
		}
		if syndrome.outcome != accepted {
			c.countNAK(syndrome)
			if c.qp.Type == hw.RC {
				syndrome.acceptedCount = uint8(i)
				return syndrome, nil
			}
			c.inSend, c.inWrite = false, false
		}
		c.expectedPSN++
	}
	return ackSyndrome{}, nil
}

// checkReference returns a NAK if data that was copied from m by reference may be invalid,
// because the requester canceled the batch or deregistered the region.
func (m *importedRegion) checkReference(header *batchHeader) ackSyndrome {
	ring.MemoryBarrier()
	switch {
	case header.isCanceled():
		return ackSyndrome{outcome: dropped}
	case m.state.Live.Load() == 0:
		return newRejectNAK(hw.LocalProtectionError)
	}
	return ackSyndrome{}
}

func (c *conn) countNAK(syndrome ackSyndrome) {
	switch counters := &c.link.hca.Counters; {
	case syndrome.outcome == rejected:
		counters.Refused++
	case syndrome.outcome == notReady && c.qp.Type == hw.RC:
		counters.RNRNAKs++
	case syndrome.outcome == notReady:
		counters.NoReceive++
	}
}

func (c *conn) newRNRNAK() ackSyndrome {
	return ackSyndrome{outcome: notReady, detail: uint8(ibproto.EncodeRNRTimer(c.qp.Attr.RNRDelay))}
}

// executeSend executes one packet of a send.
func (c *conn) executeSend(p *packet, header *batchHeader) ackSyndrome {
	qp := c.qp
	switch {
	case !p.has(continues):
		if !qp.BeginRecv() {
			return c.newRNRNAK()
		}
	case !c.inSend:
		return newRejectNAK(qp.RejectRequest(errors.New("a send packet continues a message that has not started")))
	}
	if status := qp.Fill(p.data); status != hw.Success {
		qp.FailRecv(status)
		return newRejectNAK(hca.RemoteStatus(status))
	}
	if p.has(byReference) {
		if syndrome := p.source.checkReference(header); syndrome.outcome != accepted {
			qp.UndoFill(len(p.data))
			return syndrome
		}
	}
	if c.inSend = p.has(unfinished); c.inSend {
		return ackSyndrome{}
	}

	if status := qp.CompleteRecvOfSend(p.op(), p.imm, p.has(solicited)); status != hw.Success {
		return newRejectNAK(status)
	}
	return ackSyndrome{}
}

func (c *conn) receiveDatagram(p *packet, slid hw.LID, src hw.QPN) {
	qp, grh := c.qp, p.datagram[datagramSize:]
	switch {
	case !c.link.hca.AcceptsDatagram(qp, src, le.Uint32(p.datagram)):
		return
	case len(grh) > 0 && hw.GID(grh[24:]) != c.link.gid:
		c.link.hca.Counters.NoQP++
		return
	}
	from := hca.Datagram{GRH: grh, SrcQPN: src, SLID: slid, SL: p.datagram[4] & 0xf, Solicited: p.has(solicited)}
	if p.op() == hw.OpSendImm {
		from.HasImm, from.Imm = true, p.imm
	}
	if !qp.ReceiveDatagram(&from, p.data) {
		c.countNAK(c.newRNRNAK())
	}
}

// executeOneSided executes one packet of a write, read or atomic.
func (c *conn) executeOneSided(s *session, p *packet, header *batchHeader) ackSyndrome {
	qp, op := c.qp, p.op()
	if p.has(continues) && qp.Type == hw.UC && !c.inWrite {
		return ackSyndrome{outcome: dropped}
	}
	c.inSend, c.inWrite = false, false
	region, target, violation := qp.ResolveTarget(op, p.target, p.remainingBytes)
	if violation != hca.NoViolation {
		return c.rejectAccess(p, violation)
	}
	s.shareRegion(region)
	notify := op == hw.OpWriteImm && !p.has(unfinished)
	if notify && !qp.BeginRecv() {
		return c.newRNRNAK()
	}

	var copied bool
	switch {
	case !region.TryAccess(func() { copied = p.execute(target, header) }):
		return c.rejectAccess(p, hca.MemoryFault)
	case !copied:
		return cmp.Or(p.source.checkReference(header), ackSyndrome{outcome: dropped})
	}
	ring.MemoryBarrier()
	c.inWrite = p.has(unfinished)
	if notify {
		qp.CompleteRecvOfWrite(p.imm, p.messageLength, p.has(solicited))
	}
	return ackSyndrome{}
}

// execute applies p to target. It returns false if the requester canceled data that is sent
// by reference.
func (p *packet) execute(target []byte, header *batchHeader) bool {
	switch op := p.op(); {
	case op.IsAtomic():
		le.PutUint64(p.data, hca.ExecuteAtomic(op, target, le.Uint64(p.data), le.Uint64(p.data[8:])))
	case op == hw.OpRead:
		copy(p.data, target)
	case p.has(byReference):
		return memcopy.CopyWhileValid(target, p.data, &header.to, &p.source.state.Live)
	default:
		memcopy.Copy(target, p.data)
	}
	return true
}

func (c *conn) rejectAccess(p *packet, violation hca.Violation) ackSyndrome {
	nak := newRejectNAK(c.qp.RejectAccess(p.op(), p.target, p.remainingBytes, violation))
	nak.violation = violation
	return nak
}
