package hca

import (
	"math/big"
	"math/bits"
	"os"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/ring"
)

// SharedState is the state that a region's owner publishes to the peers that map its
// segment.
type SharedState struct {
	// PrivateStripes has a bit set for each stripe that contains pages which the owner
	// no longer shares. Requests for such a stripe must go through the owner's HCA.
	PrivateStripes ring.Word64
	// Live is non-zero while the region's keys are valid.
	Live ring.Word32
}

// SegmentSize returns the size of the segment for a region of length bytes. The
// SharedState has its own page, so that unsharing data pages never affects it.
func SegmentSize(length int) int { return memutil.AlignUp(length, os.Getpagesize()) + ring.CacheLine }

// SharedStateOf returns the state in a region's segment.
func SharedStateOf(segment *mmap.Segment) *SharedState {
	mem := segment.Bytes()
	return memutil.View[SharedState](mem[len(mem)-ring.CacheLine:])
}

// StripeMask returns the stripes that the length > 0 bytes at addr overlap. A span has
// at most 64 stripes, whose size is a power of two.
func (s Span) StripeMask(addr uint64, length uint32) uint64 {
	shift, offset := max(bits.Len(uint(len(s.Mem)-1))-6, 0), addr-s.Base
	first, last := offset>>shift, (offset+uint64(length)-1)>>shift
	return (^uint64(0) << first) &^ (^uint64(1) << last)
}

// IsShared reports whether a peer that maps r sees the current content of mem, a
// non-empty part of r.
func (r *Region) IsShared(mem []byte) bool {
	return r.privateStripes == 0 || r.privateStripes&r.StripeMask(memutil.Addr(mem), uint32(len(mem))) == 0
}

// IsFullyShared is IsShared for all of r.
func (r *Region) IsFullyShared() bool { return r.privateStripes == 0 }

// MarkPrivate tells peers to start no further access to the stripes that pages overlaps.
func (r *Region) MarkPrivate(pages Extent) {
	r.privateStripes |= r.StripeMask(r.Base+uint64(pages.Start), uint32(pages.End-pages.Start))
	SharedStateOf(r.Segment).PrivateStripes.Store(r.privateStripes)
}

// Unshare replaces the marked pages with private copies, except those that are private
// already.
func (r *Region) Unshare(pages Extent) error {
	if r.privatePages == nil {
		r.privatePages = new(big.Int)
	}
	pageSize := os.Getpagesize()
	for page := pages.Start / pageSize; page < pages.End/pageSize; page++ {
		first := page
		for ; page < pages.End/pageSize && r.privatePages.Bit(page) == 0; page++ {
			r.privatePages.SetBit(r.privatePages, page, 1)
		}
		if page > first {
			if err := r.Segment.Unshare(first*pageSize, (page-first)*pageSize); err != nil {
				return err
			}
		}
	}
	return nil
}
