package hca

import (
	"encoding/binary"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/ring"
)

// SGEAt returns the remainder of the SGE that contains the byte at offset, which must
// be less than r.Length.
func (r *Request) SGEAt(offset uint32) ResolvedSGE {
	if r.DataLayout != format.SGEList {
		return ResolvedSGE{r.Mem[offset:], r.Region}
	}
	for i := 0; ; i++ {
		sge := &r.sges[i]
		if offset < uint32(len(sge.Mem)) {
			return ResolvedSGE{sge.Mem[offset:], sge.Region}
		}
		offset -= uint32(len(sge.Mem))
	}
}

// Gather fills dst with the request's data from offset on. It returns false if the
// memory faulted: see [QP.FailSendOnFault].
func (r *Request) Gather(dst []byte, offset uint32) bool {
	for len(dst) > 0 {
		sge := r.SGEAt(offset)
		n := min(len(dst), len(sge.Mem))
		if !sge.Region.Copy(dst, sge.Mem[:n]) {
			return false
		}
		dst, offset = dst[n:], offset+uint32(n)
	}
	return true
}

// Scatter stores src, the result of a read or atomic, in the request's buffers from
// offset on. It returns false if the memory faulted.
func (r *Request) Scatter(src []byte, offset uint32) bool {
	for len(src) > 0 {
		sge := r.SGEAt(offset)
		n := min(len(src), len(sge.Mem))
		if !sge.Region.Copy(sge.Mem, src[:n]) {
			return false
		}
		src, offset = src[n:], offset+uint32(n)
	}
	return true
}

// ScatterAtomic is Scatter for the original value that an atomic returned.
func (r *Request) ScatterAtomic(original uint64) bool {
	var value [8]byte
	binary.NativeEndian.PutUint64(value[:], original)
	return r.Scatter(value[:], 0)
}

// ExecuteAtomic applies op to the 8 aligned bytes of target, and returns their original
// value. It is also atomic with respect to the CPUs.
func ExecuteAtomic(op hw.Opcode, target []byte, operand, compare uint64) uint64 {
	word := ring.At64(target)
	for {
		original := word.Load()
		value := original + operand
		if op == hw.OpCompareSwap {
			if original != compare {
				return original
			}
			value = operand
		}
		if word.CompareAndSwap(original, value) {
			return original
		}
	}
}
