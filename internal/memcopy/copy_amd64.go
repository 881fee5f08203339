package memcopy

import (
	"golang.org/x/sys/cpu"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// hugeCopySize is the length from which source and destination exceed a core's private
// cache.
const hugeCopySize = 256 << 10

// copyLong uses REP MOVSB, which Go uses only on Intel CPUs. On AMD CPUs with AVX-512 it is
// 25% faster than Go's loop, but only between aligned buffers. On those without AVX-512, a
// prefetching loop is faster than both when the data is not cached.
func copyLong(dst, src []byte) {
	switch {
	case len(src) >= hugeCopySize && cpu.X86.HasAVX2 && !cpu.X86.HasAVX512F:
		n := len(src) &^ (2*ring.CacheLine - 1)
		copyWithPrefetch(dst[:n], src[:n])
		copy(dst[n:], src[n:])
	case cpu.X86.HasERMS && (memutil.Addr(dst)|memutil.Addr(src))%ring.CacheLine == 0:
		repMovsb(dst[:len(src)], src)
	default:
		copy(dst, src)
	}
}

//go:noescape
func repMovsb(dst, src []byte)

// copyWithPrefetch copies one or more pairs of cache lines.
//
//go:noescape
func copyWithPrefetch(dst, src []byte)

// copyBlocksWhileValid is CopyWhileValid for the whole 256-byte blocks of src. It holds each
// block in vector registers during the check, which avoids a second copy.
func copyBlocksWhileValid(dst, src []byte, first, second *ring.Word32) (copiedLength int, isValid bool) {
	length := len(src) &^ (4*ring.CacheLine - 1)
	if length == 0 || !cpu.X86.HasAVX2 {
		return 0, true
	}
	return length, copyWithChecks(dst[:length], src[:length], first, second)
}

//go:noescape
func copyWithChecks(dst, src []byte, first, second *ring.Word32) bool
