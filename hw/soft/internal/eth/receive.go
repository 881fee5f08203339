package eth

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

type receiver struct {
	messages sock.ReceiveBatch
	packet   transport.Packet
	deliver  func(*transport.Packet)
	frame    []byte // scratch buffer for Capture

	// The ICRC state of the last packet's GIDs, which the next packet is likely to share.
	sgid, dgid hw.GID
	flow       icrc.Flow
}

func newReceiver() receiver {
	return receiver{messages: sock.NewReceiveBatch(batchSize, wire.MaxFrameSize)}
}

// Receive implements [transport.Medium].
func (m *Medium) Receive(deliver func(*transport.Packet)) bool {
	m.in.deliver = deliver
	looped := 0
	for ; looped < batchSize && !m.loopback.empty(); looped++ {
		m.verifyAndDeliver(m.loopback.pop(), wire.VLAN{})
	}
	return m.Sockets.Receive() || looped > 0
}

func (m *Medium) receiveFrame(frame []byte, _ *sock.Addr, control sock.Control) {
	if tag, ok := strippedTag(control); ok {
		m.verifyAndDeliver(frame, tag)
	}
}

// verifyAndDeliver delivers the packet in frame if it is addressed to this port, is well
// formed and has a valid ICRC. tag is the VLAN tag that the kernel stripped.
func (m *Medium) verifyAndDeliver(frame []byte, tag wire.VLAN) {
	p := &m.in.packet
	rest, err := p.Parse(hw.Ethernet, frame)
	body := frame[min(p.Ethernet.Size(), len(frame)):]
	if tag.Tagged {
		p.Ethernet.VLAN = tag
	}
	size := p.PacketSize()
	wellFormed := err == nil && size <= min(len(rest), wire.MaxPacketSize) && p.GRH.NextHeader() == wire.NextHeaderBTH
	if !m.acceptsVLAN(p.Ethernet.VLAN) || !m.isDestination(&p.Envelope) && (wellFormed || !m.hasMAC(p.Ethernet.Dst)) {
		return
	}
	if m.CorruptPacket != nil && wellFormed {
		m.CorruptPacket(rest[:size])
	}
	if m.Capture != nil {
		m.captureFrame(&p.Ethernet, body)
	}
	switch {
	case !wellFormed:
		m.Counters.Malformed++
	case !m.in.flowOf(&p.GRH).VerifyICRC(rest[:size], 0):
		m.Counters.BadICRC++
	default:
		p.Bytes = rest[:size]
		m.in.deliver(p)
	}
}

// acceptsVLAN reports whether the port receives frames with tag. VLAN 0 carries only a
// priority, and counts as untagged.
func (m *Medium) acceptsVLAN(tag wire.VLAN) bool {
	id := hw.VLAN(tag.ID)
	return id == m.vlan || containsEntry(m.Loaded.VLANs, id)
}

// isDestination reports whether an envelope is addressed to the port or one of its groups.
func (m *Medium) isDestination(e *wire.Envelope) bool {
	if isMulticastMAC(e.Ethernet.Dst) {
		return m.groups[e.GRH.DGID]
	}
	return m.hasMAC(e.Ethernet.Dst) && containsEntry(m.Loaded.GIDs, e.GRH.DGID)
}

func (m *Medium) hasMAC(mac hw.MAC) bool { return containsEntry(m.Loaded.MACs, mac) }

// containsEntry reports whether v is in table, where the zero value marks a free slot.
func containsEntry[T comparable](table []T, v T) bool {
	var free T
	return v != free && slices.Contains(table, v)
}

// flowOf returns the ICRC state for grh. grh.DGID is one of the port's, so it never matches
// the cache's initial zero value.
func (r *receiver) flowOf(grh *wire.GRH) icrc.Flow {
	if grh.SGID != r.sgid || grh.DGID != r.dgid {
		r.sgid, r.dgid, r.flow = grh.SGID, grh.DGID, wireutil.NewGRHFlow(grh)
	}
	return r.flow
}

// captureFrame passes a frame to Capture with its VLAN tag restored.
func (m *Medium) captureFrame(header *wire.Ethernet, body []byte) {
	var head [wire.EthernetSize + wire.VLANSize]byte
	header.Put(head[:])
	m.in.frame = append(append(m.in.frame[:0], head[:header.Size()]...), body...)
	m.Capture(hw.Ethernet, m.in.frame)
}
