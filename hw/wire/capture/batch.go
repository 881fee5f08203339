package capture

import (
	"errors"

	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
)

// ErrLostID is the [Packet.Problem] of a packet whose ICRC is correct for some IPv4 ID,
// but not for the ID implied by its index in a GSO or GRO datagram. Either the sender is
// wrong or GRO merged packets with non-consecutive IDs; the capture cannot distinguish the
// two.
var ErrLostID = errors.New("IPv4 ID is not recorded in the offloaded batch")

// A batch is the data that follows one envelope. It is normally one packet. In a capture
// made before GSO or after GRO, one UDP datagram holds several packets of equal size, of
// which the last may be shorter.
type batch struct {
	data        []byte // the captured bytes, possibly truncated
	size        int    // total size on the wire
	segmentSize int    // size of every packet but the last
	flow        icrc.Flow
	id          uint16 // the first packet's IPv4 ID

	confirmed bool // a correct ICRC confirms segmentSize
}

// maxProbeCount is the number of leading packets whose ICRC may confirm a segment size.
const maxProbeCount = 3

// newBatch splits rest, the bytes after e, into packets. The capture does not record the
// segment size, so newBatch tries every size and accepts only one that an ICRC confirms.
func newBatch(e *wire.Envelope, rest []byte) batch {
	size := e.PacketSize()
	unsplit := batch{data: rest[:min(size, len(rest))], size: size, segmentSize: size, flow: wireutil.NewFlow(e), id: e.ID}
	if unsplit.confirmed = unsplit.hasGoodICRC(0); unsplit.confirmed || e.Framing != wire.RoCEv2 {
		return unsplit
	}
	split := unsplit
	for split.segmentSize = wire.MinPacketSize; split.segmentSize <= min(wire.MaxPacketSize, len(split.data), size-wire.MinPacketSize); split.segmentSize += 4 {
		if split.confirmed = split.confirmSegmentSize(); split.confirmed {
			return split
		}
	}
	return unsplit
}

func (b *batch) confirmSegmentSize() bool {
	// Most candidate sizes fail this BTH check, which avoids computing their CRCs.
	if second, _ := b.packet(1); len(second) >= wire.BTHSize && !b.hasPlausibleBTH(1) && !b.hasPlausibleBTH(2) {
		return false
	}
	for i := range min(maxProbeCount, b.packetCount()) {
		if b.hasGoodICRC(i) {
			return true
		}
	}
	return false
}

func (b *batch) packetCount() int { return (b.size + b.segmentSize - 1) / b.segmentSize }

// packet returns the captured bytes of packet i and its size on the wire.
func (b *batch) packet(i int) (data []byte, size int) {
	data = skipBytes(b.data, i*b.segmentSize)
	return data[:min(b.segmentSize, len(data))], min(b.segmentSize, b.size-i*b.segmentSize)
}

// hasPlausibleBTH reports whether packet i could start with a valid BTH.
func (b *batch) hasPlausibleBTH(i int) bool {
	var h wire.Header
	data, _ := b.packet(i)
	err := h.Peek(data)
	return !errors.Is(err, wire.ErrVersion) && h.PKey != 0
}

func (b *batch) hasGoodICRC(i int) bool {
	data, size := b.packet(i)
	return len(data) == size && b.flow.VerifyICRC(data, b.id+uint16(i))
}

// decode fills in p, which already holds the batch's envelope, from packet i.
func (b *batch) decode(p *Packet, i int) {
	data, size := b.packet(i)
	if b.packetCount() > 1 {
		p.Segment = i + 1
	}
	if p.IsIPv4() {
		p.ID += uint16(i)
	}
	switch {
	case b.confirmed && b.packetCount() == 1, b.hasGoodICRC(i):
		p.ICRC = wire.CRCGood
	case len(data) < size, size < wire.MinPacketSize:
	case size > wire.MaxPacketSize: // A batch with an unknown segment size.
		p.Problem = wire.ErrLength
	default:
		p.ICRC = wire.CRCBad
		if _, ok := b.flow.RecoverID(data, p.ID); ok && i > 0 {
			p.ICRC, p.Problem = wire.CRCUnchecked, ErrLostID
		}
	}
	p.parse(data, size)
}
