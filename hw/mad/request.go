package mad

import (
	"fmt"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
)

// ConnectionParams are the sender's parameters that both REQ and REP carry.
type ConnectionParams struct {
	GUID               uint64 // node GUID of the adapter
	QPN                hw.QPN
	PSN                hw.PSN // starting PSN: the first that the sender expects to receive
	ResponderResources uint8
	InitiatorDepth     uint8
	RNRRetries         uint8 // retry count for the receiver's QP
	FlowControl        bool
	SRQ                bool
}

// A REQ requests a connection. Its alternate path is always zero.
type REQ struct {
	ID        CommID
	ServiceID uint64
	ConnectionParams
	Type    hw.QPType
	Retries uint8 // retry count for the receiver's QP
	PKey    uint16
	MTU     hw.MTU
	Path    CMPath

	// The CM response timeouts, as exponents (4.096 µs × 2^n), and the maximum number of
	// retransmissions of a CM message.
	RemoteTimeout, LocalTimeout uint8
	CMRetries                   uint8

	PrivateData [IPHeaderSize + hw.MaxRequestData]byte
}

func (*REQ) attributeID() Attribute { return AttrREQ }

func (r *REQ) transcode(c codec) {
	transcodeField(c, &r.ID, 0, 0, 32)
	transcodeField(c, &r.ServiceID, 8, 0, 64)
	transcodeField(c, &r.GUID, 16, 0, 64)
	transcodeField(c, &r.QPN, 32, 0, 24)
	transcodeField(c, &r.ResponderResources, 35, 0, 8)
	transcodeField(c, &r.InitiatorDepth, 39, 0, 8)
	transcodeField(c, &r.RemoteTimeout, 43, 0, 5)
	transcodeField(c, &r.Type, 43, 5, 2)
	c.transcodeFlag(&r.FlowControl, 43, 7)
	transcodeField(c, &r.PSN, 44, 0, 24)
	transcodeField(c, &r.LocalTimeout, 47, 0, 5)
	transcodeField(c, &r.Retries, 47, 5, 3)
	transcodeField(c, &r.PKey, 48, 0, 16)
	c.transcodeMTU(&r.MTU, 50, 0)
	transcodeField(c, &r.RNRRetries, 50, 5, 3)
	transcodeField(c, &r.CMRetries, 51, 0, 4)
	c.transcodeFlag(&r.SRQ, 51, 4)
	r.Path.transcode(c.atOffset(52))
	c.transcodeBytes(r.PrivateData[:], 140)
}

// A CMPath is the primary path of a REQ.
type CMPath struct {
	LocalLID, RemoteLID hw.LID
	LocalGID, RemoteGID hw.GID
	FlowLabel           uint32
	Rate                uint8
	TrafficClass        uint8
	HopLimit            uint8
	SL                  uint8
	SubnetLocal         bool
	ACKTimeout          uint8 // exponent: 4.096 µs × 2^n; 0 means infinite
}

func (p *CMPath) transcode(c codec) {
	transcodeField(c, &p.LocalLID, 0, 0, 16)
	transcodeField(c, &p.RemoteLID, 2, 0, 16)
	c.transcodeBytes(p.LocalGID[:], 4)
	c.transcodeBytes(p.RemoteGID[:], 20)
	transcodeField(c, &p.FlowLabel, 36, 0, 20)
	transcodeField(c, &p.Rate, 39, 2, 6)
	transcodeField(c, &p.TrafficClass, 40, 0, 8)
	transcodeField(c, &p.HopLimit, 41, 0, 8)
	transcodeField(c, &p.SL, 42, 0, 4)
	c.transcodeFlag(&p.SubnetLocal, 42, 4)
	transcodeField(c, &p.ACKTimeout, 43, 0, 5)
}

// tcpPortSpace is RDMA_PS_TCP, the RDMA-CM port space of reliable connections.
const tcpPortSpace = 0x0106

// IPHeaderSize is the size of RDMA-CM's header at the start of a REQ's private data.
const IPHeaderSize = 36

// SetAddrs sets the service ID and the RDMA-CM header of r. from and to must have the same IP version.
func (r *REQ) SetAddrs(from, to netip.AddrPort) {
	r.ServiceID = tcpPortSpace<<16 | uint64(to.Port())
	b := r.PrivateData[:IPHeaderSize]
	clear(b)
	b[1] = 6 << 4
	if to.Addr().Is4() {
		b[1] = 4 << 4
	}
	be.PutUint16(b[2:], from.Port())
	source, target := from.Addr().AsSlice(), to.Addr().AsSlice()
	copy(b[20-len(source):], source)
	copy(b[36-len(target):], target)
}

// Addrs returns the source and destination in the RDMA-CM header and service ID of r.
func (r *REQ) Addrs() (from, to netip.AddrPort, err error) {
	b := r.PrivateData[:IPHeaderSize]
	size := map[byte]int{4: 4, 6: 16}[b[1]>>4]
	switch {
	case r.ServiceID>>16 != tcpPortSpace:
		return from, to, fmt.Errorf("%w: service ID %#x is outside RDMA-CM's TCP port space, expected %#04xXXXX", hw.ErrInvalid, r.ServiceID, tcpPortSpace)
	case b[0]>>4 != 0 || size == 0:
		return from, to, fmt.Errorf("%w: RDMA-CM header has version %d and IP version %d, expected version 0 and IP version 4 or 6", hw.ErrInvalid, b[0]>>4, b[1]>>4)
	}
	source, _ := netip.AddrFromSlice(b[20-size : 20])
	target, _ := netip.AddrFromSlice(b[36-size : 36])
	return netip.AddrPortFrom(source, be.Uint16(b[2:])), netip.AddrPortFrom(target, uint16(r.ServiceID)), nil
}

// UserData returns the private data after RDMA-CM's header.
func (r *REQ) UserData() []byte { return r.PrivateData[IPHeaderSize:] }
