package memlimit

import (
	"os"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// countUntouchedBytes returns the size of the anonymous pages that faulting in mem would
// allocate, or 0 if /proc/self/maps is unreadable.
func countUntouchedBytes(mem []byte, write bool) (size int) {
	self, err := procfs.Self()
	if err != nil {
		return 0
	}
	mappings, _ := self.ProcMaps() // nil on error
	start := uintptr(unsafe.Pointer(unsafe.SliceData(mem)))
	end := start + uintptr(len(mem))
	for _, m := range mappings {
		// A read of private anonymous memory maps the shared zero page, which costs nothing.
		isPrivateAnonymous, isSharedAnonymous := m.Inode == 0, m.Perms.Shared && m.Pathname == "/dev/zero (deleted)"
		if (isPrivateAnonymous && write || isSharedAnonymous) && m.StartAddr < end && start < m.EndAddr {
			size += countNonResidentBytes(max(start, m.StartAddr), min(end, m.EndAddr))
		}
	}
	return size
}

// countNonResidentBytes returns the size of the non-resident pages that overlap [start, end).
func countNonResidentBytes(start, end uintptr) (size int) {
	pageSize := uintptr(os.Getpagesize())
	residency := make([]byte, 16<<10) // one byte per page
	for start -= start % pageSize; start < end; start += uintptr(len(residency)) * pageSize {
		pageCount := min(uintptr(len(residency)), (end-start+pageSize-1)/pageSize)
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, start, pageCount*pageSize, uintptr(unsafe.Pointer(&residency[0]))); errno != 0 {
			break // The range is no longer mapped, which the registration reports.
		}
		for _, flags := range residency[:pageCount] {
			if flags&1 == 0 {
				size += int(pageSize)
			}
		}
	}
	return size
}
