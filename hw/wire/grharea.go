package wire

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
)

// ipv4AreaOffset is the offset of an IPv4 header in the GRH area of a UD receive buffer.
const ipv4AreaOffset = hw.GRHSize - IPv4Size

// PutGRHArea writes the GRH area, the first [hw.GRHSize] bytes of a UD receive buffer, for
// a packet of packetSize bytes that arrived in e. e.Global must be set.
func (e *Envelope) PutGRHArea(area []byte, packetSize int) {
	if e.IsIPv4() {
		clear(area[:ipv4AreaOffset])
		area = area[ipv4AreaOffset:]
	}
	e.putGRH(area, packetSize)
}

// ParseGRHArea decodes the start of a UD receive buffer whose completion has [hw.HasGRH].
// area holds a GRH, an IPv6 header, or 20 undefined bytes and an IPv4 header. The result's
// NextHeader is [NextHeaderUDP] if the packet was RoCEv2.
func ParseGRHArea(area []byte) (GRH, error) {
	if len(area) < hw.GRHSize {
		return GRH{}, ErrTruncated
	}
	// The 20 undefined bytes may resemble a GRH; in that case the IPv4 checksum
	// disambiguates. It is not required otherwise, because Soft-RoCE omits it for packets
	// within one host.
	if b := area[ipv4AreaOffset:hw.GRHSize]; b[0] == ipv4NoOptions && (area[0]>>4 != 6 || checksum.VerifyIPv4(b)) {
		var ip ipv4Header
		_, err := ip.Parse(b)
		return ip.toGRH(), err
	}
	var grh GRH
	_, err := grh.Parse(area)
	return grh, err
}
