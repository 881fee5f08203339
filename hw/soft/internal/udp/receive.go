package udp

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	receiveBufferCount = 8
	receiveBufferSize  = 64 << 10 // fits any datagram, including one that GRO has merged
)

type receiver struct {
	messages sock.ReceiveBatch
	packet   transport.Packet
	deliver  func(*transport.Packet)
}

func newReceiver() receiver {
	r := receiver{messages: sock.NewReceiveBatch(receiveBufferCount, receiveBufferSize)}
	r.packet.Framing, r.packet.Global = wire.RoCEv2, true
	return r
}

// Receive implements [transport.Medium].
func (m *Medium) Receive(deliver func(*transport.Packet)) bool {
	m.in.deliver = deliver
	return m.Sockets.Receive()
}

// receiveDatagram splits a datagram, which GRO may have merged, into packets.
func (m *Medium) receiveDatagram(e *endpoint, data []byte, from *sock.Addr, control sock.Control) {
	p, source := &m.in.packet, from.AddrPort()
	p.GRH.SGID, p.GRH.DGID = wire.GIDOf(source.Addr()), e.gid
	p.UDP.SrcPort, p.UDP.DstPort = source.Port(), e.local.Port()
	if p.SLID = hw.LID(source.Port()); p.SLID >= minForeignPort {
		p.SLID = 0
	}
	size := readControl(control, &p.GRH)
	if size <= 0 {
		size = len(data)
	}

	state := e.sources.find(source, e.local)
	id := m.verifyAndDeliver(state.flow, data[:min(size, len(data))], state.predictID())
	state.incrementsID = id != 0
	for start := size; start < len(data); start += size {
		id = m.verifyAndDeliver(state.flow, data[start:min(start+size, len(data))], id+1)
	}
	state.lastID = id
}

// receiveError processes an entry of the error queue of e. packet is the start of the
// datagram that could not be delivered to the address to.
func (m *Medium) receiveError(e *endpoint, packet []byte, to *sock.Addr, control sock.Control) {
	entry, ok := sock.ParseExtendedError(control)
	if !ok || !entry.Offender.IsValid() { // The failed send has reported a local error already.
		if entry.Errno == unix.EMSGSIZE {
			e.egressMTU = int(entry.Info)
		}
		return
	}
	destination := to.AddrPort()
	err := transport.DeliveryError{
		Errno: entry.Errno, SGID: e.gid, DGID: wire.GIDOf(destination.Addr()), UDPPort: destination.Port(),
		Reporter: entry.Offender, Interface: m.Interface.Name, MTU: int(entry.Info),
	}
	if m.HandleError(err, packet); err.Errno == unix.EMSGSIZE { // UC and UD have no other way to report it.
		m.LogDeliveryError(err)
	}
}

// readControl copies the IP header's fields from control to grh, and returns the segment
// size of a merged datagram, or 0.
func readControl(control sock.Control, grh *wire.GRH) (size int) {
	grh.TrafficClass, grh.FlowLabel = 0, 0
	for kind, data, rest := control.Next(); kind != 0; kind, data, rest = rest.Next() {
		switch kind {
		case cmsgGRO:
			size = int(native.Uint32(data))
		case cmsgTTL, cmsgHopLimit:
			grh.HopLimit = uint8(native.Uint32(data))
		case cmsgTOS:
			grh.TrafficClass = data[0]
		case cmsgFlowInfo:
			info := binary.BigEndian.Uint32(data)
			grh.TrafficClass, grh.FlowLabel = uint8(info>>20), info&(1<<20-1)
		}
	}
	return size
}

// verifyAndDeliver delivers packet if its ICRC is valid, and returns its IPv4 ID. For an
// invalid packet it returns predictedID.
func (m *Medium) verifyAndDeliver(flow icrc.Flow, packet []byte, predictedID uint16) uint16 {
	if len(packet) < wire.MinPacketSize || len(packet) > wire.MaxPacketSize {
		m.Counters.Malformed++
		return predictedID
	}
	if m.CorruptPacket != nil {
		m.CorruptPacket(packet)
	}
	p := &m.in.packet
	id, ok := flow.RecoverID(packet, predictedID)
	if p.ID = id; !p.IsIPv4() {
		p.ID = 0
	}
	if m.Capture != nil {
		m.capturePacket(&p.Envelope, packet)
	}
	if !ok {
		m.Counters.BadICRC++
		return predictedID
	}
	p.UDP.Len = uint16(wire.UDPSize + len(packet))
	p.GRH.PayloadLen, p.Bytes, p.WeakICRC = p.UDP.Len, packet, p.ID >= maxSegments
	m.in.deliver(p)
	return id
}
