package wire

import "github.com/dpeng/dpeng/hw"

// GRH is the global route header. An IPv6 header has the same layout and an IPv4 header
// converts to it, so a GRH represents the network header of every framing.
type GRH struct {
	TrafficClass uint8
	FlowLabel    uint32 // 20 bits
	PayloadLen   uint16 // from the end of the GRH to the ICRC, inclusive
	HopLimit     uint8
	SGID, DGID   hw.GID

	next uint8 // next header XOR NextHeaderBTH, so that zero means BTH
}

// Values of the next header field of a GRH or an IP header.
const (
	NextHeaderBTH = 0x1b
	NextHeaderUDP = 17
)

const flowLabelMask = 1<<20 - 1

// NextHeader returns the protocol that follows h. For the zero GRH it is [NextHeaderBTH].
func (h *GRH) NextHeader() uint8 { return h.next ^ NextHeaderBTH }

func (h *GRH) setNextHeader(protocol uint8) { h.next = protocol ^ NextHeaderBTH }

// Put writes h to the first [hw.GRHSize] bytes of b.
func (h *GRH) Put(b []byte) {
	be.PutUint32(b, 6<<28|uint32(h.TrafficClass)<<20|h.FlowLabel&flowLabelMask)
	be.PutUint16(b[4:], h.PayloadLen)
	b[6], b[7] = h.NextHeader(), h.HopLimit
	*(*hw.GID)(b[8:]), *(*hw.GID)(b[24:]) = h.SGID, h.DGID
}

// Parse decodes h from b and returns the remaining bytes.
func (h *GRH) Parse(b []byte) (rest []byte, err error) {
	if len(b) < hw.GRHSize {
		return nil, ErrTruncated
	}
	w := be.Uint32(b)
	if w>>28 != 6 {
		return nil, ErrVersion
	}
	h.TrafficClass, h.FlowLabel, h.PayloadLen = uint8(w>>20), w&flowLabelMask, be.Uint16(b[4:])
	h.setNextHeader(b[6])
	h.HopLimit, h.SGID, h.DGID = b[7], hw.GID(b[8:]), hw.GID(b[24:])
	return b[hw.GRHSize:], nil
}
