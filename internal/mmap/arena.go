package mmap

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/memutil"
)

// arenaChunk is how much address space an Arena maps at a time. Only the pages
// that are touched cost memory.
const arenaChunk = 64 << 20

// An Arena allocates page-aligned blocks from a few large private mappings, so that a ring
// needs no mapping of its own. The zero value is ready for use by any number of goroutines.
type Arena struct {
	mu     sync.Mutex
	chunks [][]byte
	unused []byte           // the rest of the newest chunk
	freed  map[int][][]byte // by size, a power of two
}

// Alloc returns n zeroed bytes.
func (a *Arena) Alloc(n int) ([]byte, error) {
	size := max(memutil.CeilPow2(n), os.Getpagesize())
	a.mu.Lock()
	defer a.mu.Unlock()

	if list := a.freed[size]; len(list) > 0 {
		a.freed[size] = list[:len(list)-1]
		return list[len(list)-1][:n], nil
	}
	if len(a.unused) < size {
		chunk, err := unix.Mmap(-1, 0, max(size, arenaChunk), unix.PROT_READ|unix.PROT_WRITE,
			unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		if err != nil {
			return nil, fmt.Errorf("map %d bytes for rings: %w", size, err)
		}
		// A huge page would back the untouched parts of every block in it. The call fails
		// only on a kernel without huge pages.
		_ = unix.Madvise(chunk, unix.MADV_NOHUGEPAGE)
		a.chunks, a.unused = append(a.chunks, chunk), chunk
	}
	block := a.unused[:n:size]
	a.unused = a.unused[size:]
	return block, nil
}

// Free frees a block from Alloc, and returns its pages to the system.
func (a *Arena) Free(block []byte) {
	block = block[:cap(block)]
	if unix.Madvise(block, unix.MADV_DONTNEED) != nil {
		clear(block) // The process has locked its pages.
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.freed == nil {
		a.freed = map[int][][]byte{}
	}
	a.freed[len(block)] = append(a.freed[len(block)], block)
}

// Close unmaps every block.
func (a *Arena) Close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	var err error
	for _, chunk := range a.chunks {
		err = errors.Join(err, unix.Munmap(chunk))
	}
	a.chunks, a.unused, a.freed = nil, nil, nil
	return err
}
