package icrc

import (
	"hash/crc32"
	"math/bits"
)

// PutICRC writes the ICRC to the last four bytes of packet. In every method of Flow, id is
// the packet's IPv4 ID. It is ignored unless f has an IPv4 header.
func (f Flow) PutICRC(packet []byte, id uint16) {
	le.PutUint32(packet[len(packet)-icrcSize:], f.computeICRC(packet, id))
}

// CopyAndPutICRC copies payload to packet[offset:] and then acts as PutICRC. On CPUs that
// use foldBlocks, the copy and the CRC are one pass.
func (f Flow) CopyAndPutICRC(packet []byte, offset int, payload []byte, id uint16) {
	dst := packet[offset : len(packet)-icrcSize]
	r, n := f.hashThroughBTH(packet, id).update(packet[bthSize:offset]).foldLong(dst[:len(payload)], payload)
	copy(dst[n:], payload[n:])
	le.PutUint32(packet[len(packet)-icrcSize:], r.finish(dst[n:]))
}

// VerifyICRC reports whether packet ends in the correct ICRC.
func (f Flow) VerifyICRC(packet []byte, id uint16) bool {
	return len(packet) >= minPacketSize && f.computeMismatch(packet, id) == 0
}

// RecoverID is VerifyICRC for a receiver that cannot see the IPv4 ID. It returns the
// unique ID that makes the ICRC correct, if there is one, and is fastest if that is guess.
// Recovery uses 16 of the CRC's 32 bits, so 1 in 65536 corrupt IPv4 packets is accepted.
func (f Flow) RecoverID(packet []byte, guess uint16) (id uint16, ok bool) {
	if len(packet) < minPacketSize {
		return 0, false
	}
	mismatch := f.computeMismatch(packet, guess)
	if mismatch == 0 {
		return guess, true
	}
	distance := idToBTH + len(packet) - icrcSize
	if f.layout != layoutIPv4 || distance > 0xffff {
		return 0, false
	}
	// Rewound to the position of the ID field, the mismatch must fit in that field's 16 bits.
	idDelta := mismatch.rewind(uint16(distance))
	if idDelta > 0xffff {
		return 0, false
	}
	return guess ^ bits.ReverseBytes16(uint16(idDelta)), true
}

func (f Flow) computeMismatch(packet []byte, id uint16) residue {
	return residue(f.computeICRC(packet, id) ^ le.Uint32(packet[len(packet)-icrcSize:]))
}

// computeICRC returns the ICRC of packet, whose last four bytes are the ICRC field.
func (f Flow) computeICRC(packet []byte, id uint16) uint32 {
	rest := packet[bthSize : len(packet)-icrcSize]
	r, n := f.hashThroughBTH(packet, id).foldLong(nil, rest)
	return r.finish(rest[n:])
}

func (f Flow) hashThroughBTH(packet []byte, id uint16) residue {
	const variant = 0xff // the byte with FECN and BECN
	bth := (*[bthSize]byte)(packet)
	return wordTables[2].lookup(uint32(f.hashEnvelope(len(packet), id))^le.Uint32(bth[0:])) ^
		wordTables[1].lookup(le.Uint32(bth[4:])|variant) ^
		wordTables[0].lookup(le.Uint32(bth[8:]))
}

// finish hashes rest, the remaining input, and returns the final CRC.
func (r residue) finish(rest []byte) uint32 {
	// hash/crc32 is fast only for whole 16-byte blocks, four or more.
	if len(rest) >= 64 {
		n := len(rest) &^ 15
		r, rest = residue(^crc32.Update(^uint32(r), crc32.IEEETable, rest[:n])), rest[n:]
	}
	if len(rest) > 0 {
		r = r.update(rest)
	}
	return ^uint32(r)
}

// hashEnvelope returns the CRC state before the BTH, for a packet of packetSize bytes from
// BTH to ICRC.
func (f Flow) hashEnvelope(packetSize int, id uint16) residue {
	n := uint16(packetSize)
	switch f.layout {
	case layoutIPv4:
		return f.state ^ ipv4LenField.lookup(ipv4Size+udpSize+n) ^ ipv4IDField.lookup(id) ^ udpLenField.lookup(udpSize+n)
	case layoutIPv6:
		return f.state ^ ipv6LenField.lookup(udpSize+n) ^ udpLenField.lookup(udpSize+n)
	case layoutGRH:
		return f.state ^ grhLenField.lookup(n)
	default:
		return f.state ^ lrhLenField.lookup((lrhSize+n)/4)
	}
}
