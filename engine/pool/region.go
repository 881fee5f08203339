package pool

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// A region is an MR divided into blocks. Each loan holds one reference to the MR.
type region struct {
	hw.MR
	pool   *Pool
	blocks buddyAllocator
	// generations holds, at index offset/minBlockSize, the generation of the loan that
	// starts at offset, or 0.
	generations []uint64
}

// A registration is a call of Allocator.Alloc in progress.
type registration struct {
	class sizeClass     // of the whole region
	done  chan struct{} // closed once err is set
	err   error
}

// isDeviceClosed reports whether the regions were closed with their device. The caller
// holds p.mu.
func (p *Pool) isDeviceClosed() bool {
	if len(p.regions) == 0 {
		return false
	}
	isOpen := p.regions[0].Retain()
	if isOpen {
		p.regions[0].Release()
	}
	return !isOpen
}

// nextRegionClass returns the size class of the next region, or 0 if Limit allows none.
// The caller holds p.mu.
func (p *Pool) nextRegionClass() sizeClass {
	return floorClass(min(p.regionSize, p.config.Limit-p.stats.Registered))
}

// beginRegistration returns the registration in progress. If isNew, the caller must run
// registerRegion for it. The caller holds p.mu.
func (p *Pool) beginRegistration() (pending *registration, isNew bool) {
	if isNew = p.registration == nil; isNew {
		p.registration = &registration{class: p.nextRegionClass(), done: make(chan struct{})}
	}
	return p.registration, isNew
}

// registerRegion adds a region to the pool and completes pending. The caller does not hold p.mu.
func (p *Pool) registerRegion(pending *registration) {
	size := pending.class.size()
	var r *region
	mr, err := p.allocator.Alloc(size, p.config.Access|hw.LocalWrite)
	if err == nil {
		r = &region{mr, p, newBuddyAllocator(pending.class), make([]uint64, size/minBlockSize)}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		pending.err = fmt.Errorf("grow the buffer pool past %d bytes: %w", p.stats.Registered, err)
	} else {
		p.regions = append(p.regions, r)
		p.stats.Registered += size
	}
	p.registration = nil
	close(pending.done)
}
