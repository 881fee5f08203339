package icrc

// VerifyVCRC checks the VCRC of an InfiniBand frame whose LRH has a packet length of
// words. present is false if frame is truncated before the end of the VCRC.
func VerifyVCRC(frame []byte, words uint16) (ok, present bool) {
	end := int(words) * 4
	if len(frame) < end+vcrcSize {
		return false, false
	}
	return VCRC(frame[:end]) == le.Uint16(frame[end:]), true
}

// VCRC returns the variant CRC of b, the bytes from the LRH to the end of the ICRC.
func VCRC(b []byte) uint16 {
	crc := uint16(0xffff)
	for _, v := range b {
		crc = crc>>8 ^ vcrcTable[byte(crc)^v]
	}
	return ^crc
}

var vcrcTable = func() (table [256]uint16) {
	const polynomial uint16 = 0xd008 // 0x100b, reflected
	for i := range table {
		crc := uint16(i)
		for range 8 {
			crc = crc>>1 ^ crc&1*polynomial
		}
		table[i] = crc
	}
	return table
}()
