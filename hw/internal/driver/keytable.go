package driver

import (
	"fmt"
	"sync"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A KeyTable holds the registered regions of one protection domain by lkey. The zero
// value is empty.
type KeyTable struct {
	mu      sync.RWMutex // guards regions; no other lock is acquired under it
	regions map[hw.Key]keyEntry
}

type keyEntry struct {
	mem    []byte
	access hw.Access
}

// Add records a region that has been given its keys.
func (t *KeyTable) Add(r *Region, access hw.Access) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.regions == nil {
		t.regions = map[hw.Key]keyEntry{}
	}
	t.regions[r.LKey] = keyEntry{r.Mem, access}
}

// Remove undoes Add. A second call does nothing, even if r's key has been reused.
func (t *KeyTable) Remove(r *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !r.keyRemoved {
		r.keyRemoved = true
		delete(t.regions, r.LKey)
	}
}

// Check implements [hw.PD.CheckSGE].
func (t *KeyTable) Check(sge hw.SGE, required hw.Access) error {
	t.mu.RLock()
	region, found := t.regions[sge.LKey]
	t.mu.RUnlock()
	addr, base, size := memutil.Addr(sge.Buf), memutil.Addr(region.mem), uint64(len(region.mem))
	switch offset := addr - base; {
	case !found:
		return fmt.Errorf("%w: the buffer is not registered: no region of this domain has lkey %#x", hw.ErrInvalid, sge.LKey)
	case offset > size || uint64(len(sge.Buf)) > size-offset:
		return fmt.Errorf("%w: the buffer of %d bytes at %#x is outside the region of lkey %#x, %d bytes at %#x", hw.ErrInvalid, len(sge.Buf), addr, sge.LKey, size, base)
	case !region.access.Has(required):
		return fmt.Errorf("%w: the region of lkey %#x has access %v, expected %v", hw.ErrInvalid, sge.LKey, region.access, required)
	}
	return nil
}
