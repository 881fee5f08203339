package transport

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

// UDP segmentation offload sends many packets in one system call if they have the same
// size. But a write's first packet is longer than its others, and so are a read's first
// and last responses. So between two udp ports, a short write or read is split into
// single-packet messages. That is standard RoCE, and uses the same PSNs.
const (
	// maxSplitPackets is the maximum packet count of a request that is split. A longer
	// request already consists of long sequences of equal-sized packets.
	maxSplitPackets = 32
	// minSplitDepth is the minimum InitiatorDepth at which split reads do not stall.
	minSplitDepth = 2 * maxSplitPackets
)

// An extent is a range of the peer's memory under one rkey.
type extent struct {
	key        hw.Key
	start, end uint64
}

func extentOf(r *hca.Request) extent {
	return extent{r.Remote.RKey, r.Remote.Addr, r.Remote.Addr + uint64(r.Length)}
}

func (e extent) contains(part extent) bool {
	return e.key == part.key && e.start <= part.start && part.start < part.end && part.end <= e.end
}

// extend widens e to cover accessed, the target of a successful request: a region is
// contiguous, so the range between them is valid too. A different key replaces e.
func (e *extent) extend(accessed extent) {
	if e.key == accessed.key && e.end != 0 {
		accessed.start, accessed.end = min(accessed.start, e.start), max(accessed.end, e.end)
	}
	*e = accessed
}

// verifiedExtent returns the range that earlier reads, or writes, have shown to be valid.
func (c *conn) verifiedExtent(isRead bool) *extent {
	if isRead {
		return &c.readable
	}
	return &c.writable
}

// shouldSplit reports whether a new request is sent as single-packet messages. Its target
// must be known to be valid, since an out-of-bounds request must not modify any memory.
func (c *conn) shouldSplit(req *request) bool {
	return c.peerLID != 0 && req.end-req.first <= maxSplitPackets && c.verifiedExtent(req.isReadOrAtomic).contains(req.target) &&
		(!req.isReadOrAtomic || c.qp.Attr.InitiatorDepth >= minSplitDepth)
}

// payloadRange returns the byte range of req that the packet at index carries. All packets
// of a split request have the same length, so the last may overlap the one before it.
func (c *conn) payloadRange(req *request, index packetIndex, requestLength uint32) (offset, length uint32) {
	if !req.split {
		offset = uint32(int(index-req.first) * c.mtu)
		return offset, min(requestLength-offset, uint32(c.mtu))
	}
	packetCount := uint32(req.end - req.first)
	length = (requestLength + packetCount - 1) / packetCount
	return min(uint32(index-req.first)*length, requestLength-length), length
}
