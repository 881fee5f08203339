package mlx4

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// The control segment (mlx4_wqe_ctrl_seg):
//
//	0   owner<<31 | opcode
//	7   fence | units
//	11  flags
//	12  immediate, or the rkey to invalidate
const (
	ownerBit     = 1 << 31
	ctrlSignaled = 3 << 2
	ctrlFence    = 1 << 6 // in byte 7, although controlFlags maps it with the flags of byte 11
)

var controlFlags = format.NewFlagCodec(ctrlSignaled, map[hw.SendFlags]uint8{
	hw.Solicited: 1 << 1, hw.FillIPCsum: 1 << 4, hw.FillL4Csum: 1 << 5, hw.Fence: ctrlFence,
})

// putControl writes a control segment. words holds the owner bit and the
// [format.EncodeOpcodeSize] value.
func putControl(u *format.DataSegment16, words uint64, flags hw.SendFlags, imm uint32) {
	bits := uint64(controlFlags.Bits[flags])
	u[0].Set(words | bits&ctrlFence)
	u[1].Set(bits&^ctrlFence<<32 | uint64(imm))
}

// decodeFlags returns the flags of the control segment with the 64-bit halves first and second.
func decodeFlags(first, second uint64) hw.SendFlags {
	return controlFlags.Flags[uint8(second>>32)&^ctrlFence|uint8(first)&ctrlFence]
}

// The HCA prefetches 64-byte blocks, and discards a block only if its first word is the
// stamp. The driver therefore stamps every block of a slot except the first before the
// slot enters the prefetch window, and writes the first word of a block last.
const (
	blockUnits = len(format.WQEBB{})
	stamp      = 0xffffffff
)

// sendRing is the state that both sides of a send ring have. A WQE occupies one slot, and
// belongs to the HCA if its owner bit equals the parity of the pass.
type sendRing struct {
	blocks []format.WQEBB
	words  []format.Word // aliases the same ring memory
	stride int           // in blocks
	slots  int
	qpn    uint32
	queue  format.SendQueue
}

func newSendRing(r format.Ring, q format.SendQueue) sendRing {
	return sendRing{
		blocks: memutil.Slots[format.WQEBB](r.Buf), words: memutil.Slots[format.Word](r.Buf),
		stride: r.Stride / format.BlockSize, slots: r.Slots, qpn: r.Num, queue: q,
	}
}

// blockIndex returns the index of the first block of the WQE with the given counter.
func (r *sendRing) blockIndex(counter uint16) int { return int(counter) & (r.slots - 1) * r.stride }

// firstWord returns the first word of the block with the given index.
func (r *sendRing) firstWord(block int) *format.Word { return &r.words[block*(format.BlockSize/4)] }

func (r *sendRing) slot(counter uint16) []format.DataSegment16 {
	return memutil.Slots[format.DataSegment16](memutil.Bytes(r.blocks[r.blockIndex(counter):][:r.stride]))
}

// getContiguousSlots returns the number of slots from counter to the end of the ring, and
// the owner bit that posts them.
func (r *sendRing) getContiguousSlots(counter uint16) (slots int, owner uint32) {
	return r.slots - int(counter)&(r.slots-1), uint32(min(int(counter)&r.slots, 1)) * ownerBit
}
