package wire

import "github.com/dpeng/dpeng/hw"

// LRH is the local route header of InfiniBand.
type LRH struct {
	VL, SL     uint8 // 4 bits each
	Global     bool  // a GRH follows
	DLID, SLID hw.LID
	Words      uint16 // 4-byte words from the LRH to the ICRC, inclusive; 11 bits

	reserved uint64 // reserved bits, preserved from parsing because the ICRC covers them
}

const (
	lrhTransport uint64 = 1 << 49 // clear in raw packets
	lrhGlobal    uint64 = 1 << 48
	lrhVersion   uint64 = 0xf << 56
	lrhReserved  uint64 = 3<<50 | 0x1f<<27
	lrhMaxWords         = 1<<11 - 1
)

// put writes h to the first [LRHSize] bytes of b.
func (h *LRH) put(b []byte) {
	be.PutUint64(b, uint64(h.VL)<<60|uint64(h.SL&0xf)<<52|lrhTransport|maskIf(h.Global, lrhGlobal)|
		uint64(h.DLID)<<32|uint64(h.Words&lrhMaxWords)<<16|uint64(h.SLID)|h.reserved)
}

// parse decodes h from b and returns the remaining bytes.
func (h *LRH) parse(b []byte) (rest []byte, err error) {
	if len(b) < LRHSize {
		return nil, ErrTruncated
	}
	w := be.Uint64(b)
	switch {
	case w&lrhTransport == 0:
		return nil, ErrNotRDMA
	case w&lrhVersion != 0:
		return nil, ErrVersion
	}
	*h = LRH{
		VL: uint8(w >> 60), SL: uint8(w >> 52 & 0xf), Global: w&lrhGlobal != 0,
		DLID: hw.LID(w >> 32), Words: uint16(w >> 16 & lrhMaxWords), SLID: hw.LID(w),
		reserved: w & lrhReserved,
	}
	return b[LRHSize:], nil
}

// ManagementVL is the VL of subnet management packets (QP0).
const ManagementVL = 15
