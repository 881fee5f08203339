package wire

import "github.com/dpeng/dpeng/hw"

// Parse decodes e from the start of frame. rest holds the packet, which has e.PacketSize()
// bytes unless frame is truncated, and any trailer. Every UDP datagram parses as RoCEv2,
// so the caller must check e.UDP.DstPort.
//
// On error, e and rest hold what was decoded so far. e.Framing is set as soon as the
// framing is identified, and for RoCEv2 e.UDP is set with it.
func (e *Envelope) Parse(link hw.LinkLayer, frame []byte) (rest []byte, err error) {
	*e = Envelope{}
	switch link {
	case hw.InfiniBand:
		return e.parseInfiniBand(frame)
	case hw.Ethernet:
		if rest, err = e.Ethernet.parse(frame); err != nil {
			return nil, err
		}
		return e.parseRoCE(rest)
	default:
		return nil, ErrFraming
	}
}

// ParseAfter is like Parse for a frame whose link header the caller has already decoded
// into link. b starts after that header.
func (e *Envelope) ParseAfter(link Ethernet, b []byte) (rest []byte, err error) {
	*e = Envelope{Ethernet: link}
	return e.parseRoCE(b)
}

// PacketSize returns the size from BTH to ICRC according to the parsed length fields.
func (e *Envelope) PacketSize() int {
	switch e.Framing {
	case InfiniBand:
		return int(e.LRH.Words)*4 - e.Size()
	case RoCEv2:
		return int(e.UDP.Len) - UDPSize
	default:
		return int(e.GRH.PayloadLen)
	}
}

func (e *Envelope) parseInfiniBand(b []byte) (rest []byte, err error) {
	if rest, err = e.LRH.parse(b); err != nil {
		return nil, err
	}
	if e.Framing, e.Global = InfiniBand, e.LRH.Global; e.Global {
		if rest, err = e.GRH.Parse(rest); err != nil {
			return nil, err
		}
		return rest, e.checkLength(int(e.GRH.PayloadLen))
	}
	return rest, e.checkLength(e.PacketSize())
}

func (e *Envelope) parseRoCE(b []byte) (rest []byte, err error) {
	switch e.Global = true; e.Ethernet.Type {
	case EtherTypeRoCEv1:
		e.Framing = RoCEv1
		if rest, err = e.GRH.Parse(b); err != nil {
			return nil, err
		}
		return rest, e.checkLength(e.PacketSize())
	case EtherTypeIPv4:
		return e.parseIPv4(b)
	case EtherTypeIPv6:
		if rest, err = e.GRH.Parse(b); err != nil {
			return nil, err
		}
		if rest, err = e.parseUDP(rest); err == nil && (isIPv4(e.GRH.SGID) || isIPv4(e.GRH.DGID)) {
			err = ErrFamily
		}
		return rest, err
	default:
		return nil, ErrNotRDMA
	}
}

func (e *Envelope) parseIPv4(b []byte) (rest []byte, err error) {
	var ip ipv4Header
	if rest, err = ip.Parse(b); err != nil {
		return nil, err
	}
	if ip.Fragment&fragmentOffset != 0 { // Only the first fragment has a UDP header.
		return nil, ErrNotRDMA
	}
	e.GRH, e.ID, e.ipv4Flags = ip.toGRH(), ip.ID, ip.Fragment^dontFragment
	switch rest, err = e.parseUDP(rest); {
	case e.Framing != RoCEv2:
	case ip.Fragment&moreFragments != 0:
		err = ErrFragment
	case b[0] != ipv4NoOptions:
		err = ErrIPOptions
	}
	return rest, err
}

func (e *Envelope) parseUDP(b []byte) (rest []byte, err error) {
	if e.GRH.NextHeader() != NextHeaderUDP {
		return nil, ErrNotRDMA
	}
	if rest, err = e.UDP.parse(b); err != nil {
		return nil, err
	}
	e.Framing = RoCEv2
	return rest, e.checkLength(int(e.GRH.PayloadLen) - UDPSize)
}

// checkLength returns ErrLength unless e.PacketSize() equals expectedSize, which comes
// from another header's length field, and is at least MinPacketSize.
func (e *Envelope) checkLength(expectedSize int) error {
	if n := e.PacketSize(); n != expectedSize || n < MinPacketSize {
		return ErrLength
	}
	return nil
}
