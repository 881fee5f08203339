package bench

import (
	"encoding/binary"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// A layout divides a memory region into slotCount slots for each QP. Indexes wrap
// around, so with one slot every message shares the same buffer.
type layout struct{ stride, qpCount, slotCount int }

func (l layout) size() int { return l.stride * l.qpCount * l.slotCount }

func (l layout) offset(qpIndex int, slot int64) int {
	return (qpIndex%l.qpCount*l.slotCount + int(slot%int64(l.slotCount))) * l.stride
}

// buffers is a memory region divided by a layout.
type buffers struct {
	layout
	region hw.MR
}

func (b buffers) slot(qpIndex int, slot int64, size int) hw.SGE {
	return b.region.SGE(b.offset(qpIndex, slot), size)
}

// A pattern is the seed of a message's content. Every byte of ^p's content differs
// from the same byte of p's.
type pattern uint64

// goldenRatio64 is 2^64 divided by the golden ratio: an odd multiplier that mixes bits well.
const goldenRatio64 = 0x9e3779b97f4a7c15

func patternOf(qpIndex int, message uint32) pattern {
	x := (uint64(qpIndex+1)<<32 | uint64(message)) * goldenRatio64
	return pattern(x ^ x>>29)
}

func (p pattern) word(offset int) uint64 { return uint64(p) ^ uint64(offset)*goldenRatio64 }

func (p pattern) byteAt(offset int) byte { return byte(p.word(offset&^7) >> (offset & 7 * 8)) }

func (p pattern) fill(buf []byte) {
	i := 0
	for ; i+8 <= len(buf); i += 8 {
		binary.LittleEndian.PutUint64(buf[i:], p.word(i))
	}
	for ; i < len(buf); i++ {
		buf[i] = p.byteAt(i)
	}
}

// verify returns an error for the first byte of buf that differs from what fill writes.
func (p pattern) verify(buf []byte) error {
	i := 0
	for i+8 <= len(buf) && binary.LittleEndian.Uint64(buf[i:]) == p.word(i) {
		i += 8
	}
	for ; i < len(buf); i++ {
		if expected := p.byteAt(i); buf[i] != expected {
			return fmt.Errorf("byte %d of %d is %#02x, expected %#02x", i, len(buf), buf[i], expected)
		}
	}
	return nil
}
