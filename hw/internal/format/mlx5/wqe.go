package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A send WQE starts at a block boundary and occupies whole blocks. Counters count blocks.
const blockUnits = len(format.WQEBB{})

func countBlocks(units int) int { return (units + blockUnits - 1) / blockUnits }

// The control segment (mlx5_wqe_ctrl_seg):
//
//	0   counter<<8 | opcode
//	4   QPN<<8 | units
//	11  flags
//	12  immediate, or the rkey to invalidate
var controlFlags = format.NewFlagCodec(0x08, map[hw.SendFlags]uint8{hw.Solicited: 0x02, hw.Fence: 0x80})

// putControl writes a control segment. words holds its first two 32-bit words.
func putControl(u *format.DataSegment16, words uint64, flags hw.SendFlags, imm uint32) {
	u[0].Set(words)
	u[1].Set(uint64(controlFlags.Bits[flags])<<32 | uint64(imm))
}

// encodeControlWords returns the first two words of a control segment, without opcode and size.
func encodeControlWords(counter uint16, qpn uint32) uint64 {
	return uint64(counter)<<40 | uint64(qpn)<<8
}
