// Package memcopy copies large buffers with the instructions that are fastest on the CPU.
package memcopy

import "github.com/dpeng/dpeng/ring"

// longCopySize is the length from which the CPU's string copy instruction is faster than
// Go's loop.
const longCopySize = 8 << 10

// Copy copies all of src to dst, which is at least as long and does not overlap src.
func Copy(dst, src []byte) {
	if len(src) < longCopySize {
		copy(dst, src)
	} else {
		copyLong(dst, src)
	}
}

// CopyWhileValid is [Copy] from memory whose owner may reuse it after zeroing one of two
// flags. It checks both flags between reading each chunk of src and writing it to dst,
// so dst never receives a byte that was written after a flag was zeroed, even if this
// process is stopped during the copy. It reports whether it copied all of src.
func CopyWhileValid(dst, src []byte, first, second *ring.Word32) bool {
	copiedLength, isValid := copyBlocksWhileValid(dst, src, first, second)
	if !isValid || copiedLength == len(src) {
		return isValid
	}
	var chunk [1 << 10]byte
	for offset := copiedLength; offset < len(src); offset += len(chunk) {
		n := copy(chunk[:], src[offset:])
		if ring.MemoryBarrier(); first.Load() == 0 || second.Load() == 0 {
			return false
		}
		copy(dst[offset:], chunk[:n])
	}
	return true
}
