package capture

import (
	"cmp"
	"time"

	"github.com/dpeng/dpeng/hw/wire"
)

// A Packet is an RDMA packet found in a capture.
type Packet struct {
	Frame int // record number, starting at 1 as in Wireshark
	Time  time.Time

	// Segment is the packet's position, starting at 1, in a GSO or GRO datagram. It is 0
	// if the datagram holds only this packet.
	Segment int

	wire.Envelope
	wire.CRCs
	Header     wire.Header
	HasBTH     bool // the BTH fields of Header are set
	HasHeader  bool // the extension header fields of Header are set too
	PayloadLen int  // according to the length fields, even if truncated; -1 if they are invalid

	// Problem is a defect of the packet other than a bad CRC, or the reason why its ICRC
	// could not be verified.
	Problem error
}

// parse decodes the headers of a packet of size bytes, of which b is the captured prefix.
func (p *Packet) parse(b []byte, size int) {
	err := p.Header.Peek(b)
	p.HasBTH, p.HasHeader = len(b) >= wire.BTHSize, err == nil
	if p.HasHeader {
		p.PayloadLen, err = p.Header.PayloadLen(size)
	}
	if err != nil {
		p.PayloadLen = -1
	}
	if len(b) < size {
		err = wire.ErrTruncated
	}
	p.Problem = cmp.Or(p.Problem, err)
}
