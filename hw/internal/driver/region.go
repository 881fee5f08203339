package driver

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
)

// A Region implements [hw.MR] except for Deregister.
type Region struct {
	Object
	Mem        []byte
	LKey, RKey hw.Key

	keyRemoved bool // guarded by the KeyTable's lock
	// references is the number of Retain calls not yet released, plus closedFlag once
	// the region is closed. Whoever makes it equal closedFlag calls freeMemory.
	references atomic.Uint64
	freeMemory func() error // nil if the application owns Mem
}

const closedFlag = 1 << 63

// CheckRegion checks a region's size and access flags against a device's caps.
func CheckRegion(size int, access hw.Access, caps hw.Caps) error {
	if access.Has(hw.RemoteInvalidate) && !caps.Has(hw.CapInvalidate) {
		return fmt.Errorf("%w: RemoteInvalidate requires a device with CapInvalidate", hw.ErrInvalid)
	}
	if access&(hw.RemoteWrite|hw.RemoteAtomic) != 0 && !access.Has(hw.LocalWrite) {
		return fmt.Errorf("%w: RemoteWrite and RemoteAtomic need LocalWrite too", hw.ErrInvalid)
	}
	return cmp.Or(checkAccess(access), CheckSize("the size in bytes", size, mmap.PhysicalMemory()))
}

func checkAccess(access hw.Access) error {
	if access&^(hw.FullAccess|hw.RemoteInvalidate) != 0 {
		return fmt.Errorf("%w: unknown access bits in %#x", hw.ErrInvalid, uint8(access))
	}
	return nil
}

// CreateRegion is [Objects.Create] for a region. Closing r calls deregister. unmap is nil
// unless r.Mem comes from Alloc, and runs once r is deregistered and not retained. A region
// that lies within another's allocated memory keeps that region open and its memory mapped.
func (t *Objects) CreateRegion(r *Region, pd *Object, register, deregister, unmap func() error) error {
	return t.Create(&r.Object, "memory region", []*Object{pd}, func() (func() error, error) {
		if err := register(); err != nil {
			return nil, err
		}
		if index, isWithin := t.findAllocation(r); unmap != nil {
			t.allocated = slices.Insert(t.allocated, index, r)
			r.freeMemory = unmap
		} else if isWithin {
			parent := t.allocated[index]
			r.uses = append(r.uses, &parent.Object)
			parent.Retain() // It succeeds, because t.allocated holds only open regions.
			r.freeMemory = parent.dropReference
		}
		return func() error {
			if unmap != nil {
				index, _ := t.findAllocation(r)
				t.allocated = slices.Delete(t.allocated, index, index+1)
			}
			r.references.Add(closedFlag + 1) // The reference covers deregister.
			if err := deregister(); err != nil {
				return err // The device may still access the memory, so it stays mapped.
			}
			return r.dropReference()
		}, nil
	})
}

// Retain implements [hw.MR].
func (r *Region) Retain() bool {
	for {
		references := r.references.Load()
		if references&closedFlag != 0 {
			return false
		}
		if r.references.CompareAndSwap(references, references+1) {
			return true
		}
	}
}

// Release implements [hw.MR].
func (r *Region) Release() { _ = r.dropReference() } // A failed munmap only leaks the mapping.

func (r *Region) dropReference() error {
	for {
		references := r.references.Load()
		if references&^closedFlag == 0 {
			return nil
		}
		if r.references.CompareAndSwap(references, references-1) {
			if references-1 != closedFlag || r.freeMemory == nil {
				return nil
			}
			return r.freeMemory()
		}
	}
}

// findAllocation returns the index of the allocated region that contains r's first byte and
// true, or the index at which to insert r and false.
func (t *Objects) findAllocation(r *Region) (int, bool) {
	return slices.BinarySearchFunc(t.allocated, memutil.Addr(r.Mem), func(a *Region, addr uint64) int {
		if addr-memutil.Addr(a.Mem) < uint64(len(a.Mem)) {
			return 0
		}
		return cmp.Compare(memutil.Addr(a.Mem), addr)
	})
}

// Bytes implements [hw.MR].
func (r *Region) Bytes() []byte { return r.Mem }

// SGE implements [hw.MR].
func (r *Region) SGE(off, n int) hw.SGE { return hw.SGE{Buf: r.Mem[off:][:n:n], LKey: r.LKey} }

// Remote implements [hw.MR].
func (r *Region) Remote() hw.Remote { return hw.Remote{Addr: memutil.Addr(r.Mem), RKey: r.RKey} }
