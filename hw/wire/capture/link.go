package capture

import (
	"errors"

	"github.com/gopacket/gopacket/layers"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	linkTypeInfiniBand layers.LinkType = 247

	// Header sizes of Linux cooked captures ("tcpdump -i any") and of BSD loopback.
	sllSize      = 16
	sll2Size     = 20
	loopbackSize = 4

	// EtherTypes of outer VLAN tags: 802.1ad, and the pre-standard value.
	etherTypeQinQ    wire.EtherType = 0x88a8
	etherTypeOldQinQ wire.EtherType = 0x9100
)

var errLinkType = errors.New("unknown link type")

// parseEnvelope decodes the envelope of the record b like [wire.Envelope.Parse], and
// verifies the VCRC of an InfiniBand frame.
func (p *Packet) parseEnvelope(linkType layers.LinkType, b []byte) (rest []byte, err error) {
	switch linkType {
	case layers.LinkTypeEthernet:
		if len(b) < wire.EthernetSize {
			return nil, wire.ErrTruncated
		}
		link := wire.Ethernet{Dst: hw.MAC(b), Src: hw.MAC(b[6:]), Type: wire.EtherType(be.Uint16(b[12:]))}
		return p.parseTagged(link, b[wire.EthernetSize:])
	case layers.LinkTypeLinuxSLL:
		return p.parseCooked(b, sllSize, sllSize-2)
	case layers.LinkTypeLinuxSLL2:
		return p.parseCooked(b, sll2Size, 0)
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		return p.parseIP(b)
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		return p.parseIP(skipBytes(b, loopbackSize))
	case linkTypeInfiniBand:
		if rest, err = p.Parse(hw.InfiniBand, b); err != nil {
			return rest, err
		}
		switch ok, present := icrc.VerifyVCRC(b, p.LRH.Words); {
		case ok:
			p.VCRC = wire.CRCGood
		case present:
			p.VCRC = wire.CRCBad
		}
		return rest, nil
	case linkTypeERF:
		switch erfType, frame := parseERF(b); erfType {
		case erfTypeInfiniBand:
			return p.parseEnvelope(linkTypeInfiniBand, frame)
		case erfTypeEthernet:
			return p.parseEnvelope(layers.LinkTypeEthernet, frame)
		}
	}
	return nil, errLinkType
}

func (p *Packet) parseCooked(b []byte, size, typeOffset int) (rest []byte, err error) {
	if len(b) < size {
		return nil, wire.ErrTruncated
	}
	return p.parseTagged(wire.Ethernet{Type: wire.EtherType(be.Uint16(b[typeOffset:]))}, b[size:])
}

// parseTagged skips any number of VLAN tags, keeps the innermost, and parses the envelope.
func (p *Packet) parseTagged(link wire.Ethernet, b []byte) (rest []byte, err error) {
	for link.Type == wire.EtherTypeVLAN || link.Type == etherTypeQinQ || link.Type == etherTypeOldQinQ {
		if len(b) < wire.VLANSize {
			return nil, wire.ErrTruncated
		}
		link.VLAN, link.Type, b = wire.VLANOf(be.Uint16(b)), wire.EtherType(be.Uint16(b[2:])), b[wire.VLANSize:]
	}
	return p.ParseAfter(link, b)
}

func (p *Packet) parseIP(b []byte) (rest []byte, err error) {
	link := wire.Ethernet{Type: wire.EtherTypeIPv4}
	if len(b) > 0 && b[0]>>4 == 6 {
		link.Type = wire.EtherTypeIPv6
	}
	return p.ParseAfter(link, b)
}
