package transport

import (
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Port runs the transport for the QPs of one port. It implements [hca.MulticastLink].
type Port struct {
	hca     *hca.Port
	medium  Medium
	deliver func(*Packet) // p.receive, allocated once

	routes        map[format.Address]Route // cache for datagrams
	routesVersion uint64                   // hca.Changes when routes was last cleared
	groups        map[hw.GID][]*hca.QP

	senderCount int               // RC QPs with packets in flight
	responders  fifo.Queue[*conn] // have responses to send at the end of the poll
	delayedACKs []*conn           // have a delayed ACK to send when ackTimer fires
	ackTimer    hca.Timer

	peers       map[peerAddress]*peer
	probedPeers int          // peers whose probe is running
	newProbes   []*lossProbe // not yet cancelable: see lossProbe.cancelable
	resets      resetLimiter

	now     time.Duration // cached until the next flush; 0 if not read yet
	in, out wire.Header   // of the packets being received and sent
	grhArea [hw.GRHSize]byte
	batch   txBatch
	// staging holds a payload from memory that may fault. It is filled before the packet
	// is reserved, so that a fault leaves no partial packet in the medium.
	staging [wire.MaxPayloadSize]byte
}

// NewPort returns the link that runs the transport over medium, which it then owns.
func NewPort(port *hca.Port, medium Medium) hca.Link {
	p := &Port{
		hca: port, medium: medium,
		routes: map[format.Address]Route{}, groups: map[hw.GID][]*hca.QP{}, peers: map[peerAddress]*peer{},
	}
	p.deliver, p.ackTimer.Fire, p.batch.flushTimer.Fire = p.receive, p.sendDelayedACKs, p.flush
	p.out.Migrated = true // There is never an alternate path.
	medium.SetErrorHandler(p.handleDeliveryError)
	return p
}

// Register adds entry to the port's tables.
func (p *Port) Register(entry hw.Entry) (int, error) { return p.medium.Register(entry) }

// Unregister undoes one Register.
func (p *Port) Unregister(entry hw.Entry) error { return p.medium.Unregister(entry) }

// Info implements [hca.Link].
func (p *Port) Info() hw.PortInfo { return p.medium.Info() }

// Resolve implements [hca.Link].
func (p *Port) Resolve(to *format.Address) error {
	_, err := p.medium.Route(to)
	return err
}

// Poll implements [hca.Link]. Responses are sent after the whole batch has been
// received, so that one acknowledgement covers it.
func (p *Port) Poll() bool {
	p.flush()
	p.batch.sentSincePoll = false
	if !p.medium.Receive(p.deliver) && p.responders.Len() == 0 {
		if len(p.newProbes) > 0 {
			p.markProbesCancelable()
		}
		return false
	}
	for range p.responders.Len() {
		c := p.responders.Pop()
		c.inResponders = false
		c.sendResponses()
	}
	p.flush()
	return true
}

// Sleep implements [hca.Link].
func (p *Port) Sleep() bool {
	p.sendDelayedACKs()
	return p.responders.Len() == 0 && p.medium.Sleep()
}

// Close implements [hca.Link].
func (p *Port) Close() {
	p.hca.Lock()
	p.flush()
	p.hca.Unlock()
	p.medium.Close()
}

// time returns the HCA's time. It reads the clock at most once between flushes.
func (p *Port) time() time.Duration {
	if p.now == 0 {
		p.now = p.hca.Now()
	}
	return p.now
}

// send adds a packet with the header p.out to the batch, and returns the buffer for its
// payload of length bytes.
func (p *Port) send(route Route, length int) []byte {
	packet, offset := p.beginPacket(route, length)
	return packet[offset:][:length]
}

// sendPayload is send for a contiguous payload in memory that cannot fault.
func (p *Port) sendPayload(route Route, payload []byte) {
	const minFusedCopy = 256 // Below this size, the call of CopyPayload costs more than it saves.
	if packet, offset := p.beginPacket(route, len(payload)); len(payload) < minFusedCopy {
		copy(packet[offset:], payload)
	} else {
		route.CopyPayload(packet, offset, payload)
	}
}

// beginPacket reserves a packet for a payload of length bytes, writes its header and
// padding, and returns the offset of the payload.
func (p *Port) beginPacket(route Route, length int) (packet []byte, offset int) {
	packet = route.ReservePacket(p.out.Opcode.PacketSize(length))
	offset = p.out.Put(packet, length)
	clear(packet[offset+length:][:ibproto.PadLen(length)])
	p.batch.packets, p.batch.bytes = p.batch.packets+1, p.batch.bytes+len(packet)
	p.hca.Counters.PacketsSent++
	return packet, offset
}

// receive parses the header of packet into p.in, and passes packet to its QP.
func (p *Port) receive(packet *Packet) {
	counters, h := &p.hca.Counters, &p.in
	counters.PacketsReceived++
	payload, err := h.Parse(packet.Bytes)
	switch {
	case err != nil || wireutil.KindOf(h.Opcode) == wireutil.KindUnknown:
		counters.Malformed++
	case packet.WeakICRC && packet.SLID != 0: // A dpeng port never sends that IPv4 ID.
		counters.BadICRC++
	case h.DestQPN == hw.MulticastQPN || ibproto.IsMulticast(packet.GRH.DGID):
		p.receiveMulticast(packet, payload)
	default:
		if p.probedPeers > 0 {
			p.cancelPeerProbe(packet)
		}
		qp := p.hca.LookupQP(h.DestQPN)
		if c := p.connOf(qp); c != nil {
			c.receive(packet, h, payload)
		} else if isReset(h) {
			p.receiveReset(packet, payload)
		} else if counters.NoQP++; qp == nil {
			p.sendReset(packet)
		}
	}
}

// connOf returns the conn of qp, or nil unless qp is attached to this port and accepts
// the opcode of p.in.
func (p *Port) connOf(qp *hca.QP) *conn {
	if qp == nil || p.in.Opcode != wire.CNP && wireutil.ServiceOf(p.in.Opcode) != qp.Type {
		return nil
	}
	if c, ok := qp.Transport.(*conn); ok && c.port == p {
		return c
	}
	return nil
}
