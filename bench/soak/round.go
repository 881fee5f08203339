package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"math/rand/v2"

	"github.com/dpeng/dpeng/hw"
)

const (
	maxOperations  = 32 // per round
	maxGuard       = 64 // bytes between two operations
	maxInline      = 64
	patternOffsets = 1 << 20 // offsets in a pattern at which a round may start
)

// A patternPair is the random data of every message, indexed by role. The target's pattern
// is the complement of the initiator's, and a round fills both buffers from the same offset.
// Every transferred byte therefore changes the byte that it overwrites.
type patternPair [2][]byte

// A role is one side of a connection.
type role int

const (
	initiator role = iota
	target
)

func newPatternPair(window int) patternPair {
	n := patternPair{make([]byte, max(window, slotSize)+patternOffsets), make([]byte, max(window, slotSize)+patternOffsets)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(n[initiator]) // It never fails.
	for i, b := range n[initiator] {
		n[target][i] = ^b
	}
	return n
}

// An operation is one RC work request. It has the same offset in both sides' buffers.
type operation struct {
	opcode       hw.Opcode
	flags        hw.SendFlags
	offset, size int
	imm          uint32
	operand      uint64
	compareFails bool // a compare-swap whose comparison must fail
	splitSeed    int  // determines where the scatter/gather lists are split
}

func (op *operation) hasImm() bool { return op.opcode == hw.OpSendImm || op.opcode == hw.OpWriteImm }

// A round is a list of operations that are posted together. Guard bytes surround each.
type round struct {
	key        uint64
	caps       hw.Caps // that both devices have
	maxSize    int     // of the largest message
	bufferSize int
	patterns   patternPair

	source    rand.PCG
	random    *rand.Rand
	number    int
	ops       []operation
	byteCount int         // the sum of the operations' sizes
	initial   patternPair // the buffers' contents before the round
}

var opcodeMix = [...]hw.Opcode{
	hw.OpSend, hw.OpSend, hw.OpSendImm, hw.OpWrite, hw.OpWrite, hw.OpWriteImm, hw.OpRead, hw.OpRead,
	hw.OpCompareSwap, hw.OpFetchAdd,
}

// generate derives a round from r.key and number alone.
func (r *round) generate(number int) {
	if r.random == nil {
		r.random = rand.New(&r.source)
	}
	r.source.Seed(r.key, uint64(number))
	r.number, r.ops, r.byteCount = number, r.ops[:0], 0
	end, largest := 0, logUniform(r.random, 2*r.maxSize)
	for i := range 1 + r.random.IntN(maxOperations) {
		op := r.generateOperation(end, min(largest, r.maxSize), number == 0 && i == 0)
		if op.offset+op.size+maxGuard > r.bufferSize {
			break
		}
		r.ops, r.byteCount, end = append(r.ops, op), r.byteCount+op.size, op.offset+op.size
	}
	shift := r.random.IntN(patternOffsets)
	r.initial = patternPair{r.patterns[initiator][shift:][:end+maxGuard], r.patterns[target][shift:][:end+maxGuard]}
}

func (r *round) generateOperation(after, largest int, first bool) operation {
	random := r.random
	op := operation{
		opcode: opcodeMix[random.IntN(len(opcodeMix))], offset: after + 1 + random.IntN(maxGuard), size: logUniform(random, largest),
		imm: random.Uint32(), operand: random.Uint64(), compareFails: random.IntN(4) == 0, splitSeed: random.Int(),
	}
	switch {
	case first && r.caps.Has(hw.CapInvalidate):
		op.opcode = hw.OpSendInvalidate
	case op.opcode.IsAtomic() && r.caps.Has(hw.CapAtomic):
		op.offset, op.size = (op.offset+7)&^7, 8
	case op.opcode.IsAtomic():
		op.opcode = hw.OpRead
	}
	op.flags = hw.SendFlags(random.Uint32()) & (hw.Unsignaled | hw.Inline)
	if op.size > maxInline || op.opcode.IsReadOrAtomic() {
		op.flags &^= hw.Inline
	}
	if random.IntN(16) == 0 {
		op.flags |= hw.Fence
	}
	return op
}

// logUniform returns a value from 0 to limit, with every power-of-two range equally likely.
// One value in four is within 1 of a power of two, to test packet and page boundaries.
func logUniform(random *rand.Rand, limit int) int {
	power := 1 << random.IntN(bits.Len(uint(limit|1)))
	if random.IntN(4) == 0 {
		return min(power-1+random.IntN(3), limit)
	}
	return min(power+random.IntN(power), limit)
}

// fillBuffer writes one side's initial contents to memory.
func (r *round) fillBuffer(memory []byte, side role) { copy(memory, r.initial[side]) }

// initialWord returns the value of the target's word before the atomic op.
func (r *round) initialWord(op *operation) uint64 {
	return binary.NativeEndian.Uint64(r.initial[target][op.offset:])
}

// verify checks one side's memory after the round, including sources and guard bytes.
func (r *round) verify(memory []byte, side role) *Failure {
	var word [8]byte
	from := 0
	for i := range r.ops {
		op := &r.ops[i]
		expected := r.initial[initiator][op.offset:][:op.size]
		if op.opcode.IsReadOrAtomic() {
			expected = r.initial[target][op.offset:][:op.size]
		}
		switch {
		case side == target && op.opcode == hw.OpFetchAdd:
			expected = binary.NativeEndian.AppendUint64(word[:0], r.initialWord(op)+op.operand)
		case side == target && op.opcode == hw.OpCompareSwap && !op.compareFails:
			expected = binary.NativeEndian.AppendUint64(word[:0], op.operand)
		}
		end, guard := op.offset+op.size, len(r.initial[side])
		if i+1 < len(r.ops) {
			guard = (end + r.ops[i+1].offset + 1) / 2
		}
		for _, part := range [...]struct {
			at       int
			expected []byte
		}{{op.offset, expected}, {from, r.initial[side][from:op.offset]}, {end, r.initial[side][end:guard]}} {
			if f := compareBytes(memory[part.at:], part.expected); f != nil {
				f.Op, f.Size, f.Offset = op.opcode.String(), op.size, f.Offset+part.at-op.offset
				return f
			}
		}
		from = guard
	}
	return nil
}

// compareBytes returns a Mismatch if actual does not start with expected.
func compareBytes(actual, expected []byte) *Failure {
	if bytes.Equal(actual[:len(expected)], expected) {
		return nil
	}
	// If the second pass finds no difference, data arrived after its completion: also a failure.
	f, mismatchCount := &Failure{Kind: Mismatch, Detail: "a byte changed while it was checked"}, 0
	for i, b := range expected {
		if actual[i] == b {
			continue
		}
		if mismatchCount++; mismatchCount == 1 {
			f.Offset, f.Detail = i, fmt.Sprintf("a byte is %#02x, expected %#02x", actual[i], b)
		}
	}
	if mismatchCount > 1 {
		f.Detail += fmt.Sprintf(", and %d more are wrong", mismatchCount-1)
	}
	return f
}

// appendSGEs appends up to parts non-empty SGEs that cover op.
func (op *operation) appendSGEs(sgl []hw.SGE, mr hw.MR, parts int) []hw.SGE {
	offset, left := op.offset, op.size
	for n := op.splitSeed % parts; n > 0 && left > 1 && !op.opcode.IsAtomic(); n-- {
		size := 1 + op.splitSeed/parts%(left-1)
		sgl, offset, left = append(sgl, mr.SGE(offset, size)), offset+size, left-size
	}
	if left > 0 {
		sgl = append(sgl, mr.SGE(offset, left))
	}
	return sgl
}
