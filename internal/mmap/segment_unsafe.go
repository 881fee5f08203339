package mmap

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Unshare replaces length bytes at offset, both multiples of the page size, with
// private pages of the same content at the same address. Other processes can no
// longer change them. Concurrent writes by this process are preserved, because the
// kernel copies each page on its first write. s must come from NewSegment, and the
// pages must still be shared.
func (s *Segment) Unshare(offset, length int) error {
	pages := s.mem[offset:][:length]
	_, err := unix.MmapPtr(int(s.file.Fd()), int64(offset), unsafe.Pointer(&pages[0]), uintptr(length),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	if err != nil {
		return fmt.Errorf("unshare %d bytes at offset %d: %w", length, offset, err)
	}
	for i := 0; i < length; i += os.Getpagesize() {
		atomic.AddUint32((*uint32)(unsafe.Pointer(&pages[i])), 0) // Forces the copy.
	}
	return nil
}
