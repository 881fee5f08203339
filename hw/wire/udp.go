package wire

import "github.com/dpeng/dpeng/hw/internal/checksum"

// UDPPort is the UDP destination port of RoCEv2.
const UDPPort = 4791

// UDP is a UDP header.
type UDP struct {
	SrcPort, DstPort uint16
	Len              uint16 // including this header
	Checksum         uint16 // 0 for none
}

// put writes h to the first [UDPSize] bytes of b.
func (h *UDP) put(b []byte) {
	be.PutUint64(b, uint64(h.SrcPort)<<48|uint64(h.DstPort)<<32|uint64(h.Len)<<16|uint64(h.Checksum))
}

// parse decodes h from b and returns the remaining bytes.
func (h *UDP) parse(b []byte) (rest []byte, err error) {
	if len(b) < UDPSize {
		return nil, ErrTruncated
	}
	*h = UDP{be.Uint16(b), be.Uint16(b[2:]), be.Uint16(b[4:]), be.Uint16(b[6:])}
	return b[UDPSize:], nil
}

// computeSourcePort derives the UDP source port from flowLabel, so that ECMP keeps a flow
// on one route. A receiver must accept any source port.
func computeSourcePort(flowLabel uint32) uint16 {
	flowLabel &= flowLabelMask
	return 0xc000 | uint16(flowLabel^flowLabel>>14)
}

// putUDPChecksum writes the checksum of datagram, using the addresses in route.
func putUDPChecksum(datagram []byte, route *GRH) {
	src, dst := route.SGID[:], route.DGID[:]
	if isIPv4(route.DGID) {
		src, dst = src[12:], dst[12:]
	}
	checksum.PutUDP(datagram, src, dst)
}
