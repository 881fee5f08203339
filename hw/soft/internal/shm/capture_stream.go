package shm

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A frameStream converts one QP's requests, and their responses, to frames. In the ring,
// messages are split at the record size and the PSN counts those packets. A frameStream
// splits them at the MTU instead, and numbers the frames. Both sides compute the same
// frames.
type frameStream struct {
	emit                              func(*wire.Envelope, wire.Header, []byte)
	requestEnvelope, responseEnvelope wire.Envelope
	mtu                               int

	head          streamPosition // after the last packet emitted
	acked         streamPosition // after the last packet accepted: a retransmission starts here
	unacked       fifo.Queue[*parsedBatch]
	readRemainder []byte // read response data that does not yet fill a frame
}

// A streamPosition is a point between two packets of a frameStream.
type streamPosition struct {
	seq       hw.PSN // of the next packet in the ring
	psn       hw.PSN // of the message's first frame
	msn       uint32 // messages before this one
	offset    int    // bytes of the message before this position
	remainder []byte // the trailing bytes that do not yet fill a frame
}

func (s *frameStream) reverse() *frameStream {
	s.requestEnvelope, s.responseEnvelope = s.responseEnvelope, s.requestEnvelope
	return s
}

// nextPSN returns the PSN of the first frame after position.
func (s *frameStream) nextPSN(position streamPosition) hw.PSN {
	return ibproto.AddPSN(position.psn, position.offset/s.mtu)
}

// emitRequests emits the requests of b.
func (s *frameStream) emitRequests(b *parsedBatch) {
	if b.typ == hw.RC {
		if b.psn == s.acked.seq {
			s.head = s.acked
		}
		s.unacked.Push(b)
	}
	for i := range b.packets {
		p := &b.packets[i]
		if !p.has(continues) && s.head.offset > 0 { // UC lost the rest of a message.
			s.head = streamPosition{psn: ibproto.AddPSN(s.nextPSN(s.head), 1)}
		}
		b.positions = append(b.positions, s.head)
		if p.has(continues) == (s.head.offset > 0) {
			s.advance(p, s.emitRequestFrames(b, p))
		}
		s.head.seq = ibproto.AddPSN(b.psn, i+1)
	}
	b.positions = append(b.positions, s.head)
}

// emitRequestFrames emits the frames that p fills, and returns the remaining data.
func (s *frameStream) emitRequestFrames(b *parsedBatch, p *packet) (remainder []byte) {
	position, e, op := s.head, s.requestEnvelope, p.op()
	h := wire.Header{
		DestQPN: b.dest, SrcQPN: b.src, Imm: p.imm,
		Remote: p.target.Add(-position.offset), DMALen: p.remainingBytes + uint32(position.offset),
	}
	switch {
	case b.typ == hw.UD:
		h.QKey, e.LRH.SL = le.Uint32(p.datagram), p.datagram[4]
		_, err := e.GRH.Parse(p.datagram[datagramSize:])
		if e.Global = err == nil; b.src == hw.SMIQPN {
			e.LRH.VL = wire.ManagementVL
		}
	case op.IsAtomic():
		h.Operand, h.Compare = le.Uint64(p.data), le.Uint64(p.data[8:])
	}
	emit := func(psn hw.PSN, first, last bool, payload []byte) {
		h.Opcode, h.PSN = wireutil.RequestOpcode(b.typ, op, first, last), psn
		h.Solicited, h.AckRequest = last && p.has(solicited), last && b.typ == hw.RC
		s.emit(&e, h, payload)
	}
	if !op.IsReadOrAtomic() {
		return s.splitFrames(position, position.remainder, p, emit)
	}
	if position.offset == 0 {
		emit(position.psn, true, true, nil)
	}
	return nil
}

// advance moves the head past a packet.
func (s *frameStream) advance(p *packet, remainder []byte) {
	position := &s.head
	position.offset, position.remainder = position.offset+len(p.data), remainder
	if !p.has(unfinished) {
		*position = streamPosition{psn: ibproto.AddPSN(position.psn, ibproto.PacketCount(position.offset, hw.MTU(s.mtu))), msn: position.msn + 1}
	}
}

// splitFrames emits the frames that remainder followed by p's data fill, and returns the
// remaining data.
func (s *frameStream) splitFrames(position streamPosition, remainder []byte, p *packet, emit func(psn hw.PSN, first, last bool, payload []byte)) []byte {
	data, isLastPacket := slices.Concat(remainder, p.data), !p.has(unfinished)
	for n, last := position.offset/s.mtu, false; !last && (isLastPacket || len(data) >= s.mtu); n++ {
		size := min(len(data), s.mtu)
		last = isLastPacket && size == len(data)
		emit(ibproto.AddPSN(position.psn, n), n == 0, last, data[:size])
		data = data[size:]
	}
	return data
}

// emitResponses emits the responses to the oldest unacknowledged batch.
func (s *frameStream) emitResponses(syndrome ackSyndrome) {
	if s.unacked.Len() == 0 {
		return
	}
	b := s.unacked.Pop()
	acceptedCount := len(b.packets)
	if syndrome.outcome != accepted {
		acceptedCount = min(acceptedCount, int(syndrome.acceptedCount))
		s.unacked = fifo.Queue[*parsedBatch]{} // The responder drops the batches that follow.
	}
	if syndrome.outcome == dropped && acceptedCount == 0 {
		return
	}
	for i := range acceptedCount {
		s.emitReadOrAtomicResponse(b, i)
	}
	s.acked = b.positions[acceptedCount]
	s.emitACK(b, acceptedCount, syndrome)
}

// emitReadOrAtomicResponse emits the response to packet i of b, if that is a read or an
// atomic.
func (s *frameStream) emitReadOrAtomicResponse(b *parsedBatch, i int) {
	p, position := &b.packets[i], b.positions[i]
	h := wire.Header{DestQPN: b.src, Syndrome: wire.ACK, MSN: position.msn + 1}
	switch {
	case p.op().IsAtomic():
		h.Opcode, h.PSN, h.Original = wire.AtomicAcknowledge, position.psn, le.Uint64(p.data)
		s.emit(&s.responseEnvelope, h, nil)
	case p.op() == hw.OpRead:
		s.readRemainder = s.splitFrames(position, s.readRemainder, p, func(psn hw.PSN, first, last bool, payload []byte) {
			h.Opcode, h.PSN = wireutil.ReadResponseOpcode(first, last), psn
			s.emit(&s.responseEnvelope, h, payload)
		})
	}
}

// emitACK emits the ACK or NAK for b, of which acceptedCount packets were accepted.
func (s *frameStream) emitACK(b *parsedBatch, acceptedCount int, syndrome ackSyndrome) {
	h := wire.Header{Opcode: wire.Acknowledge, DestQPN: b.src, PSN: s.nextPSN(s.acked), MSN: s.acked.msn}
	switch {
	case syndrome.outcome == notReady:
		h.Syndrome = wireutil.NewRNRNAK(syndrome.timer())
	case syndrome.outcome == rejected:
		h.Syndrome = wireutil.NewNAK(syndrome.status())
	case h.PSN == s.nextPSN(b.positions[0]) || b.packets[acceptedCount-1].op().IsReadOrAtomic():
		return // No new frame was accepted, or the response already acknowledges it.
	default:
		h.Syndrome, h.PSN = wire.ACK, ibproto.AddPSN(h.PSN, -1)
	}
	s.emit(&s.responseEnvelope, h, nil)
}
