package icrc

import "github.com/dpeng/dpeng/hw"

// A Flow is the CRC state over the headers that all packets between two addresses share. A
// CRC is linear, so the per-packet fields (the lengths and the IPv4 ID) are added by table
// lookup instead of rehashing the headers.
type Flow struct {
	state  residue // CRC state after the headers, with the per-packet fields as zero
	layout layout
}

// A layout identifies the headers before the BTH that the ICRC covers.
type layout uint8

const (
	layoutLRH layout = iota
	layoutGRH
	layoutIPv4
	layoutIPv6
)

// idToBTH is the distance in bytes from the start of the IPv4 ID to the BTH.
const idToBTH = ipv4Size - 4 + udpSize

// Lookup tables of the per-packet fields, built from each field's distance to the BTH.
var (
	lrhLenField  = newFieldTable(lrhSize - 4)
	grhLenField  = newFieldTable(hw.GRHSize - 4)
	ipv4LenField = newFieldTable(ipv4Size - 2 + udpSize)
	ipv4IDField  = newFieldTable(idToBTH)
	ipv6LenField = newFieldTable(hw.GRHSize - 4 + udpSize)
	udpLenField  = lrhLenField
)

// NewFlow returns the flow of the packets that follow headers, which it does not
// modify. headers is an LRH if there is no GRH, and otherwise excludes the link
// header: a GRH, or an IPv4 or IPv6 header and a UDP header. Its length tells which.
func NewFlow(headers []byte) Flow {
	// The variant fields, which a switch or router may change, are hashed as ones.
	// The fields that vary per packet are hashed as zeros.
	var buffer [hw.GRHSize + udpSize]byte
	b := buffer[:copy(buffer[:], headers)]
	layout := layoutGRH
	switch len(b) {
	case lrhSize:
		b[0] |= 0xf0            // VL
		b[4], b[5] = b[4]&^7, 0 // length
		return Flow{initial.update(b), layoutLRH}
	case ipv4Size + udpSize:
		layout = layoutIPv4
		b[1], b[8], b[10], b[11] = 0xff, 0xff, 0xff, 0xff // TOS, TTL, checksum
		be.PutUint32(b[2:], 0)                            // length, ID
	case hw.GRHSize + udpSize:
		layout = layoutIPv6
		fallthrough
	default:
		be.PutUint32(b, 0x6fff_ffff)  // version, traffic class, flow label
		b[4], b[5], b[7] = 0, 0, 0xff // length, hop limit
	}
	if layout != layoutGRH {
		be.PutUint32(b[len(b)-4:], 0x0000_ffff) // UDP length, checksum
	}
	return Flow{afterMaskedLRH.update(b), layout}
}

// afterMaskedLRH is the CRC state after an all-ones LRH, with which the ICRC of every
// packet that has a GRH or IP header starts.
var afterMaskedLRH = initial.update([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
