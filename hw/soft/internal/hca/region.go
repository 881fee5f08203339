package hca

import (
	"fmt"
	"math/big"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
)

// A PD is the number of a protection domain.
type PD uint32

// A Span is memory together with its base address in requests.
type Span struct {
	Base uint64
	Mem  []byte
}

// Contains reports whether the n bytes at addr lie within the span.
func (s Span) Contains(addr uint64, n uint32) bool {
	off, size := addr-s.Base, uint64(len(s.Mem)) // An address below Base wraps to a huge offset.
	return off <= size && uint64(n) <= size-off
}

// At returns the n bytes at addr, which the span holds.
func (s Span) At(addr uint64, n uint32) []byte {
	off := addr - s.Base
	return s.Mem[off : off+uint64(n)]
}

// A Region is registered memory.
type Region struct {
	Span
	Key    hw.Key
	PD     PD
	Access hw.Access
	// Segment holds the memory if peers can map it, and is otherwise nil. The
	// memory comes first in it, and then a page with the [SharedState].
	Segment *mmap.Segment

	privateStripes uint64   // this process's copy of SharedState.PrivateStripes
	privatePages   *big.Int // a bit for each unshared page
}

// Register assigns r's key, which makes r accessible to requests.
func (h *HCA) Register(r *Region) error {
	if h.regions.count >= Limits.MRs {
		return fmt.Errorf("%w: the device supports at most %d regions", hw.ErrLimit, Limits.MRs)
	}
	r.Base, r.Key = memutil.Addr(r.Mem), hw.Key(h.regions.add(r))
	if r.Segment != nil {
		SharedStateOf(r.Segment).Live.Store(1)
	}
	return nil
}

// Region returns the region with a key, or nil.
func (h *HCA) Region(key hw.Key) *Region { return h.regions.get(uint32(key)) }

// Revoke invalidates r's keys, if they are still valid. After it returns, no request
// writes to r.
func (h *HCA) Revoke(r *Region) {
	if h.Region(r.Key) != r {
		return
	}
	if r.Segment != nil {
		SharedStateOf(r.Segment).Live.Store(0)
		for link := range h.DirectLinks() {
			link.Withdraw(r)
		}
	}
	h.regions.remove(uint32(r.Key))
}

// locate returns the n bytes at addr and their region, or nil unless key names a region of
// pd that contains them and has the required access.
func (h *HCA) locate(pd PD, key hw.Key, addr uint64, n uint32, required hw.Access) (*Region, []byte) {
	if r := h.Region(key); r != nil && r.PD == pd && r.Access.Has(required) && r.Contains(addr, n) {
		return r, r.At(addr, n)
	}
	return nil, nil
}
