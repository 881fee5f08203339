package format

import (
	"math/bits"

	"github.com/dpeng/dpeng/ring"
)

// RecordSize is the number of bytes that any format needs for a ring's doorbell records.
const RecordSize = 16

// A Word is a big-endian 32-bit word that transfers ownership of ring memory: a doorbell
// record, or the word with an entry's owner bit.
type Word ring.Word32

// WordAt returns the word in the first 4 bytes of b.
func WordAt(b []byte) *Word { return (*Word)(ring.At32(b)) }

// LoadAcquire loads w before any later memory access.
func (w *Word) LoadAcquire() uint32 { return bits.ReverseBytes32((*ring.Word32)(w).Load()) }

// StoreRelease stores v after every earlier memory access.
func (w *Word) StoreRelease(v uint32) { (*ring.Word32)(w).StoreRelease(bits.ReverseBytes32(v)) }

// LoadRelaxed loads w without ordering.
func (w *Word) LoadRelaxed() uint32 { return bits.ReverseBytes32((*ring.Word32)(w).LoadRelaxed()) }

// StoreRelaxed stores v without ordering.
func (w *Word) StoreRelaxed(v uint32) { (*ring.Word32)(w).StoreRelaxed(bits.ReverseBytes32(v)) }

// XorRelaxed inverts the bits of w in mask, without ordering. It is not atomic.
func (w *Word) XorRelaxed(mask uint32) {
	(*ring.Word32)(w).StoreRelaxed((*ring.Word32)(w).LoadRelaxed() ^ bits.ReverseBytes32(mask))
}

// MaskIf returns mask if set, and otherwise zero.
func MaskIf(set bool, mask uint32) uint32 {
	if set {
		return mask
	}
	return 0
}

// EncodeDoorbell returns the value for [ring.Doorbell.Ring] that stores two big-endian words.
func EncodeDoorbell(first, second uint32) uint64 {
	return bits.ReverseBytes64(uint64(first)<<32 | uint64(second))
}

// DecodeDoorbell is the inverse of EncodeDoorbell.
func DecodeDoorbell(value uint64) (first, second uint32) {
	value = bits.ReverseBytes64(value)
	return uint32(value >> 32), uint32(value)
}
