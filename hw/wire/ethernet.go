package wire

import "github.com/dpeng/dpeng/hw"

// An EtherType identifies the protocol that follows an Ethernet header.
type EtherType uint16

// The EtherTypes that RoCE uses.
const (
	EtherTypeIPv4   EtherType = 0x0800
	EtherTypeVLAN   EtherType = 0x8100
	EtherTypeIPv6   EtherType = 0x86dd
	EtherTypeRoCEv1 EtherType = 0x8915
)

// Ethernet is an Ethernet II header with at most one 802.1Q tag.
type Ethernet struct {
	Dst, Src hw.MAC
	VLAN     VLAN
	Type     EtherType
}

// A VLAN is an 802.1Q tag. The zero value means untagged, which differs from a tag with ID 0.
type VLAN struct {
	Tagged       bool
	Priority     uint8 // 3 bits
	DropEligible bool
	ID           uint16 // 12 bits
}

const (
	maxVLANID               = 1<<12 - 1
	vlanDropEligible uint16 = 1 << 12
)

// VLANOf decodes the tag control information tci.
func VLANOf(tci uint16) VLAN {
	return VLAN{Tagged: true, Priority: uint8(tci >> 13), DropEligible: tci&vlanDropEligible != 0, ID: tci & maxVLANID}
}

// TCI returns the tag control information of v. It is the inverse of [VLANOf].
func (v VLAN) TCI() uint16 {
	return uint16(v.Priority)<<13 | maskIf(v.DropEligible, vlanDropEligible) | v.ID&maxVLANID
}

// Size returns the size of h in bytes, including its VLAN tag.
func (h *Ethernet) Size() int {
	if h.VLAN.Tagged {
		return EthernetSize + VLANSize
	}
	return EthernetSize
}

// Put writes h to the first h.Size() bytes of b.
func (h *Ethernet) Put(b []byte) {
	*(*hw.MAC)(b), *(*hw.MAC)(b[6:]) = h.Dst, h.Src
	if v := h.VLAN; v.Tagged {
		be.PutUint16(b[12:], uint16(EtherTypeVLAN))
		be.PutUint16(b[14:], v.TCI())
	}
	be.PutUint16(b[h.Size()-2:], uint16(h.Type))
}

// parse decodes h from b and returns the remaining bytes.
func (h *Ethernet) parse(b []byte) (rest []byte, err error) {
	if len(b) < EthernetSize {
		return nil, ErrTruncated
	}
	*h = Ethernet{Dst: hw.MAC(b), Src: hw.MAC(b[6:]), Type: EtherType(be.Uint16(b[12:]))}
	if h.Type == EtherTypeVLAN {
		if len(b) < EthernetSize+VLANSize {
			return nil, ErrTruncated
		}
		h.VLAN, h.Type = VLANOf(be.Uint16(b[14:])), EtherType(be.Uint16(b[16:]))
	}
	return b[h.Size():], nil
}
