package icrc

import "github.com/klauspost/cpuid/v2"

// hasWideCLMUL selects foldBlocks. hash/crc32 multiplies 128 bits at a time, or 512 with
// AVX-512. CPUs with VPCLMULQDQ but no AVX-512, such as AMD Zen 3, can multiply 256.
var hasWideCLMUL = cpuid.CPU.Supports(cpuid.AVX2, cpuid.VPCLMULQDQ) && !cpuid.CPU.Supports(cpuid.AVX512F)

// A foldConstants holds the two multipliers, one per 64-bit half, that move 16 bytes
// forward by a fixed distance in a message without changing its CRC.
type foldConstants [2]uint64

func newFoldConstants(distance int) foldConstants {
	return foldConstants{uint64(one.advance(distance+4)) << 1, uint64(one.advance(distance-4)) << 1}
}

var constants = [...]foldConstants{newFoldConstants(128), newFoldConstants(32), newFoldConstants(16)}

// foldLong hashes the leading 128-byte blocks of b, if there are at least two and
// hasWideCLMUL is set. It also copies them to dst, unless dst is nil. It returns the new
// state and the number of bytes consumed.
func (r residue) foldLong(dst, b []byte) (residue, int) {
	n := len(b) &^ 127
	if !hasWideCLMUL || n < 256 {
		return r, 0
	}
	var folded [16]byte
	foldBlocks(&folded, &constants, r, dst, b[:n])
	return residue(0).update(folded[:]), n
}

// foldBlocks reduces b, starting from state r, to 16 bytes with the same CRC. It is bound
// by the carry-less multiplier, so the copy to dst is almost free.
//
//go:noescape
func foldBlocks(folded *[16]byte, constants *[3]foldConstants, r residue, dst, b []byte)
