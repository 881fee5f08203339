package mmap

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/memutil"
)

// hugePage is the size of a transparent huge page where pages have 4 KiB.
const hugePage = 2 << 20

// mapAligned maps fd shared, aligned to a huge page if size can fill one. The kernel aligns
// it only where shared memory uses huge pages by default.
func mapAligned(fd, size, prot int) ([]byte, error) {
	if size < hugePage {
		p, err := unix.MmapPtr(fd, 0, nil, uintptr(size), prot, unix.MAP_SHARED)
		if err != nil {
			return nil, err
		}
		return unsafe.Slice((*byte)(p), size), nil
	}
	length := memutil.AlignUp(size, os.Getpagesize())
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(length+hugePage), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	reservation := unsafe.Slice((*byte)(p), length+hugePage)
	padding := int(-memutil.Addr(reservation) % hugePage)
	if _, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&reservation[padding]), uintptr(length), prot, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		return nil, errors.Join(err, unmap(reservation))
	}
	_, _ = unmap(reservation[:padding]), unmap(reservation[padding+length:]) // At worst some address space is lost.
	return reservation[padding:][:size:size], nil
}

func unmap(mem []byte) error {
	if len(mem) == 0 {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem)))
}

// UseHugePages backs a new segment with as many huge pages as fit in it, if the system has
// them available. They count as used memory at once.
func (s *Segment) UseHugePages() {
	whole := s.mem[:len(s.mem)&^(hugePage-1)]
	if len(whole) == 0 {
		return
	}
	_ = unix.Madvise(s.mem, unix.MADV_HUGEPAGE)
	// By default shared memory ignores that advice, but from Linux 6.1 it can be
	// collapsed wherever it has a page.
	for i := 0; i < len(whole); i += hugePage {
		whole[i] = 0
	}
	_ = unix.Madvise(whole, unix.MADV_COLLAPSE)
}
