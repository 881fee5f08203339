package shm

import (
	"cmp"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A tap converts a port's batches to the InfiniBand frames that would have carried them. A
// port with a tap shares no region and publishes no grant, so all requests and data pass
// through its rings.
//
// A port knows only its own QP's path and MTU, and assumes that the peer's match.
type tap struct {
	link  *link
	frame [wire.MaxFrameSize]byte
}

// captureOutbound emits the requests of a batch that is about to be published.
func (t *tap) captureOutbound(c *conn, s *session, record []byte) {
	b := parseBatch(s, record)
	if c.outbound == nil || b.typ == hw.UD {
		c.outbound = t.newStream(b.psn, &c.qp.Attr, s.lid)
	}
	c.outbound.emitRequests(&b)
}

// respond is [session.respond] that also emits the requests and their responses.
func (t *tap) respond(s *session, record []byte) (packets int, err error) {
	if len(record) < batchHeaderSize {
		return s.respond(record)
	}
	b := parseBatch(s, record)
	in := t.findInboundStream(&b, s.lid)
	in.emitRequests(&b)
	if packets, err = s.respond(record); err == nil {
		in.emitResponses(memutil.View[batchHeader](record).ackSyndrome())
	}
	return packets, err
}

// findInboundStream returns the stream for b, which came from the LID from. A datagram, or
// a batch to which no QP is connected, gets a new stream.
func (t *tap) findInboundStream(b *parsedBatch, from hw.LID) *frameStream {
	var c *conn
	if qp := t.link.hca.QP(b.dest); qp != nil && qp.Type == b.typ && qp.Attr.DestQPN == b.src && qp.Attr.Path.DLID == from {
		c, _ = qp.Transport.(*conn)
	}
	if c == nil || c.link != t.link {
		return t.newStream(b.psn, new(hw.QPAttr), from).reverse()
	}
	if c.inbound == nil {
		c.inbound = t.newStream(c.qp.Attr.RecvPSN, &c.qp.Attr, from).reverse()
	}
	return c.inbound
}

// newStream starts a stream from this port to a peer.
func (t *tap) newStream(start hw.PSN, attr *hw.QPAttr, peer hw.LID) *frameStream {
	port, path := t.link.Info(), attr.Path
	path.DLID = peer
	s := &frameStream{emit: t.emit, mtu: int(cmp.Or(attr.MTU, mtu)), head: streamPosition{seq: start, psn: start}}
	s.acked, s.requestEnvelope.Framing = s.head, wire.InfiniBand
	_ = s.requestEnvelope.Route(&port, &path) // The transition to RTR has checked the path.
	s.responseEnvelope = s.requestEnvelope
	s.responseEnvelope.LRH.SLID, s.responseEnvelope.LRH.DLID = peer, port.LID
	s.responseEnvelope.GRH.SGID, s.responseEnvelope.GRH.DGID = s.requestEnvelope.GRH.DGID, s.requestEnvelope.GRH.SGID
	return s
}

func (t *tap) emit(e *wire.Envelope, h wire.Header, payload []byte) {
	h.PKey, h.Migrated = wire.DefaultPKey, true
	f := wire.Frame{Envelope: *e, Header: h, Payload: payload}
	n, err := f.Put(t.frame[:])
	if err != nil {
		t.link.hca.Logger.Error("shm: capture a frame", "error", err)
		return
	}
	t.link.hca.Capture(hw.InfiniBand, t.frame[:n])
}

// A parsedBatch is a parsed record. Its packets still point into the ring.
type parsedBatch struct {
	typ       hw.QPType
	src, dest hw.QPN
	psn       hw.PSN
	packets   []packet
	positions []streamPosition // before each packet, and after the last
}

// parseBatch stops at a malformed packet. A canceled batch has no packets.
func parseBatch(s *session, record []byte) parsedBatch {
	header, rest := memutil.View[batchHeader](record), record[batchHeaderSize:]
	b := parsedBatch{psn: header.psn & mask24}
	var count int
	b.typ, b.dest = header.dest()
	b.src, count = header.source()
	for len(b.packets) < count && b.typ <= hw.UD && !header.isCanceled() {
		var p packet
		if rest = p.parse(s, b.typ, rest); rest == nil {
			break
		}
		b.packets = append(b.packets, p)
	}
	return b
}
