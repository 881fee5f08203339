// Package icrc computes the invariant CRC (ICRC) of InfiniBand and RoCE packets, and
// the variant CRC (VCRC) of InfiniBand frames. [NewFlow] hashes the headers before
// the BTH once per pair of addresses. The resulting [Flow] then writes or verifies the
// ICRC of each packet, given only the bytes from BTH to ICRC.
package icrc

import "encoding/binary"

// Header sizes in bytes. Package wire, which exports them, imports this package.
const (
	lrhSize       = 8
	ipv4Size      = 20
	udpSize       = 8
	bthSize       = 12
	icrcSize      = 4
	vcrcSize      = 2
	minPacketSize = bthSize + icrcSize
)

// Headers are big-endian, and CRCs little-endian.
var be, le = binary.BigEndian, binary.LittleEndian
