package wire

import (
	"cmp"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Framing is the encapsulation of an InfiniBand transport packet.
type Framing uint8

// The supported framings. The zero value is invalid.
const (
	InfiniBand Framing = 1 + iota
	RoCEv1
	RoCEv2
)

// String returns "InfiniBand", "RoCEv1" or "RoCEv2".
func (f Framing) String() string {
	if f < InfiniBand || f > RoCEv2 {
		return "no framing"
	}
	return [...]string{InfiniBand: "InfiniBand", RoCEv1: "RoCEv1", RoCEv2: "RoCEv2"}[f]
}

// LinkLayer returns the link layer that carries f, or zero if f is invalid.
func (f Framing) LinkLayer() hw.LinkLayer {
	return maskIf(f == InfiniBand, hw.InfiniBand) | maskIf(f == RoCEv1 || f == RoCEv2, hw.Ethernet)
}

// An Envelope holds the headers that precede the BTH. Put computes the derived fields:
// every length, LRH.Global, Ethernet.Type, and the IP next header of RoCEv2.
type Envelope struct {
	Framing  Framing
	LRH      LRH      // InfiniBand
	Ethernet Ethernet // RoCE

	Global bool // a GRH or an IP header is present; required for RoCE
	GRH    GRH  // for RoCEv2, the IP header: IPv4 if the GIDs are IPv4-mapped

	ID        uint16 // the IPv4 identification field
	UDP       UDP    // RoCEv2
	ipv4Flags uint16 // flags and fragment offset XOR dontFragment, so that zero means DF
}

// Route sets the LRH, GRH and UDP fields of e from path and the sending port, for
// e.Framing. The caller sets e.Ethernet. On error, e is unchanged.
func (e *Envelope) Route(port *hw.PortInfo, path *hw.Path) error {
	next := *e
	next.LRH = LRH{SL: path.SL, DLID: path.DLID, SLID: port.LID}
	next.UDP = UDP{SrcPort: computeSourcePort(path.FlowLabel), DstPort: UDPPort}
	if e.Framing == RoCEv2 && port.LID != 0 { // A udp port's LID is its UDP port number.
		next.UDP = UDP{SrcPort: uint16(port.LID), DstPort: uint16(cmp.Or(ibproto.PeerPort(path), UDPPort))}
	}
	next.Global, next.GRH = path.Global, GRH{}
	if path.Global {
		if int(path.GIDIndex) >= len(port.GIDs) || port.GIDs[path.GIDIndex] == (hw.GID{}) {
			return ErrGIDIndex
		}
		next.GRH = GRH{
			TrafficClass: path.TrafficClass, FlowLabel: path.FlowLabel, HopLimit: path.HopLimit,
			SGID: port.GIDs[path.GIDIndex], DGID: path.DGID,
		}
	}
	if e.Framing.LinkLayer() != port.LinkLayer {
		return ErrFraming
	}
	if err := next.validate(); err != nil {
		return err
	}
	*e = next
	return nil
}

func (e *Envelope) validate() error {
	switch {
	case e.Framing.LinkLayer() == 0:
		return ErrFraming
	case e.Framing != InfiniBand && !e.Global:
		return ErrNoGRH
	case e.Framing == RoCEv2 && isIPv4(e.GRH.SGID) != isIPv4(e.GRH.DGID):
		return ErrFamily
	}
	return nil
}

// IsIPv4 reports whether e is RoCEv2 over IPv4.
func (e *Envelope) IsIPv4() bool { return e.Framing == RoCEv2 && isIPv4(e.GRH.DGID) }

// Size returns the serialized size of e in bytes.
func (e *Envelope) Size() int { return e.linkSize() + e.networkSize() }

func (e *Envelope) linkSize() int {
	if e.Framing == InfiniBand {
		return LRHSize
	}
	return e.Ethernet.Size()
}

// networkSize returns the size of the GRH, or of the IP and UDP headers.
func (e *Envelope) networkSize() int {
	switch {
	case e.IsIPv4():
		return IPv4Size + UDPSize
	case e.Framing == RoCEv2:
		return hw.GRHSize + UDPSize
	case e.Global:
		return hw.GRHSize
	default:
		return 0
	}
}

// Put serializes e into b, for a packet of packetSize bytes from BTH to ICRC, and returns e.Size().
func (e *Envelope) Put(b []byte, packetSize int) (int, error) {
	if err := e.validate(); err != nil {
		return 0, err
	}
	if packetSize < 0 || packetSize > MaxPacketSize {
		return 0, ErrLength
	}
	if e.Framing == InfiniBand {
		lrh := e.LRH
		lrh.Global, lrh.Words = e.Global, uint16((e.Size()+packetSize)/4)
		lrh.put(b)
	} else {
		ethernet := e.Ethernet
		ethernet.Type = e.etherType()
		ethernet.Put(b)
	}
	e.putNetwork(b[e.linkSize():], packetSize)
	return e.Size(), nil
}

func (e *Envelope) etherType() EtherType {
	switch {
	case e.IsIPv4():
		return EtherTypeIPv4
	case e.Framing == RoCEv2:
		return EtherTypeIPv6
	default:
		return EtherTypeRoCEv1
	}
}

func (e *Envelope) putNetwork(b []byte, packetSize int) {
	if e.Global {
		e.putGRH(b, packetSize)
	}
	if e.Framing == RoCEv2 {
		udp := e.UDP
		udp.Len = uint16(UDPSize + packetSize)
		udp.put(b[e.networkSize()-UDPSize:])
	}
}

// putGRH writes the GRH or, for RoCEv2, the IP header.
func (e *Envelope) putGRH(b []byte, packetSize int) {
	grh := e.GRH
	grh.PayloadLen = uint16(packetSize)
	if e.Framing == RoCEv2 {
		grh.PayloadLen += UDPSize
		grh.setNextHeader(NextHeaderUDP)
	}
	if !e.IsIPv4() {
		grh.Put(b)
		return
	}
	ip := ipv4Header{
		TOS: grh.TrafficClass, TotalLen: IPv4Size + grh.PayloadLen, ID: e.ID, Fragment: e.ipv4Flags ^ dontFragment,
		TTL: grh.HopLimit, Protocol: NextHeaderUDP, Src: [4]byte(grh.SGID[12:]), Dst: [4]byte(grh.DGID[12:]),
	}
	ip.Put(b)
}
