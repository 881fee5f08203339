package ibproto

import (
	"encoding/binary"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
)

// PermissiveLID is the LID that every port accepts. On RoCE, a CM REQ carries it as both
// LIDs of its path.
const PermissiveLID hw.LID = 0xffff

const maxVLANID = 1<<12 - 1

const macLocalBit = 0x02 // inverted in an EUI-64

// LinkLocalGID returns the link-local GID that a port derives from its MAC address m.
func LinkLocalGID(m hw.MAC) hw.GID {
	return hw.GID{0: 0xfe, 0x80, 8: m[0] ^ macLocalBit, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}
}

// MACOf returns the MAC address for a multicast GID, or for a link-local GID derived from
// a MAC address. It returns false for any other GID, which needs neighbour resolution.
func MACOf(g hw.GID) (hw.MAC, bool) {
	if IsMulticast(g) {
		if netip.AddrFrom16(g).Is4In6() {
			return hw.MAC{0x01, 0x00, 0x5e, g[13] & 0x7f, g[14], g[15]}, true
		}
		return hw.MAC{0x33, 0x33, g[12], g[13], g[14], g[15]}, true
	}
	mac := hw.MAC{g[8] ^ macLocalBit, g[9], g[10], g[13], g[14], g[15]}
	if binary.BigEndian.Uint16(g[11:]) <= maxVLANID { // Early RoCE stored the VLAN ID in these two bytes.
		g[11], g[12] = 0xff, 0xfe
	}
	if g != LinkLocalGID(mac) {
		return hw.MAC{}, false
	}
	return mac, true
}

// IsMulticast reports whether g is an InfiniBand, IPv6 or IPv4 multicast address.
func IsMulticast(g hw.GID) bool { return netip.AddrFrom16(g).Unmap().IsMulticast() }

// PeerPort returns the UDP port of the dpeng port that a RoCEv2 path addresses. It
// returns 0 if the destination is a multicast group or another RoCE implementation.
func PeerPort(path *hw.Path) hw.LID {
	if path.DLID == PermissiveLID || IsMulticast(path.DGID) {
		return 0
	}
	return path.DLID
}
