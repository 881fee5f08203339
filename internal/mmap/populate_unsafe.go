package mmap

import (
	"fmt"
	"math"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/memutil"
)

// Populate faults in the pages of mem, for writing or only for reading. It fails
// if they are not mapped that way. Before Linux 5.14 it does nothing.
func Populate(mem []byte, write bool) error {
	advice, use := unix.MADV_POPULATE_READ, "readable"
	if write {
		advice, use = unix.MADV_POPULATE_WRITE, "writable"
	}
	if !canPopulate() {
		return nil
	}
	// The kernel holds the process's mmap lock during each call, which blocks the Go
	// runtime's own mmap calls, so each call covers only a few milliseconds of work.
	for chunk := range slices.Chunk(mem, 8<<20) {
		pageOffset := uintptr(memutil.Addr(chunk)) % uintptr(os.Getpagesize())
		_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(unsafe.Pointer(&chunk[0]))-pageOffset, pageOffset+uintptr(len(chunk)), uintptr(advice))
		if errno != 0 {
			return fmt.Errorf("the %d bytes at %#x are not all %s memory: %w", len(mem), memutil.Addr(mem), use, errno)
		}
	}
	return nil
}

// canPopulate probes with an empty range, for which only an unknown advice value fails.
var canPopulate = sync.OnceValue(func() bool {
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, unix.MADV_POPULATE_READ)
	return errno == 0
})

// PhysicalMemory returns the bytes of memory that the host has.
func PhysicalMemory() int {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxInt
	}
	return int(info.Totalram) * int(info.Unit)
}
