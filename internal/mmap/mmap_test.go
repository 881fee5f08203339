package mmap_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// isMapped reports whether the page that contains mem[0] is mapped.
func isMapped(mem []byte) bool { return unix.Msync(mem[:1], unix.MS_ASYNC) == nil }

func TestArena(t *testing.T) {
	var arena mmap.Arena
	sizes := []int{1, 4096, 4097, 100_000, 1}
	allocate := func() (blocks [][]byte) {
		for i, size := range sizes {
			block := assert.Must(arena.Alloc(size))(t)
			if !bytes.Equal(block, make([]byte, size)) || memutil.Addr(block)%uint64(os.Getpagesize()) != 0 {
				t.Fatalf("the block of %d bytes at %#x is not zeroed, or not on a page", size, memutil.Addr(block))
			}
			copy(block, bytes.Repeat([]byte{byte(1 + i)}, size))
			blocks = append(blocks, block)
		}
		return blocks
	}

	first := allocate()
	for i, block := range first {
		assert.Equal(t, "bytes that no other block overwrote", bytes.Count(block, []byte{byte(1 + i)}), sizes[i])
		arena.Free(block)
	}
	for _, block := range allocate() {
		reused := slices.ContainsFunc(first, func(old []byte) bool { return memutil.Addr(old) == memutil.Addr(block) })
		assert.Equal(t, "a freed block is used again", reused, true)
	}
	huge := assert.Must(arena.Alloc(100 << 20))(t) // more than a chunk
	huge[len(huge)-1] = 1
	assert.Error(t, assert.Err(arena.Alloc(1<<60)), unix.ENOMEM, "for rings")

	assert.OK(t, arena.Close())
	assert.Equal(t, "mapped after Close", isMapped(first[0]) || isMapped(huge), false)
}

const segmentSize = 10_000

func newSegment(t *testing.T, sharing mmap.Sharing) (s *mmap.Segment, fd int) {
	t.Helper()
	hwtest.CheckLeaks(t)
	s = assert.Must(mmap.NewSegment("dpeng-test", segmentSize, sharing))(t)
	t.Cleanup(func() { assert.OK(t, s.Close()) })
	return s, int(s.File().Fd())
}

func mapSegment(t *testing.T, fd int, sharing mmap.Sharing) []byte {
	t.Helper()
	s := assert.Must(mmap.MapSegment(fd, segmentSize, sharing))(t)
	t.Cleanup(func() { assert.OK(t, s.Close()) })
	return s.Bytes()
}

func TestSegmentIsSealed(t *testing.T) {
	_, fd := newSegment(t, mmap.Writable)
	for what, err := range map[string]error{
		"shrink": unix.Ftruncate(fd, 1),
		"grow":   unix.Ftruncate(fd, 2*segmentSize),
		"seal":   assert.Err(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE)),
	} {
		assert.Equal[error](t, what, err, unix.EPERM)
	}
}

func TestOnlyTheOwnerWritesAReadOnlySegment(t *testing.T) {
	s, fd := newSegment(t, mmap.ReadOnly)
	view := mapSegment(t, fd, mmap.ReadOnly)
	s.Bytes()[segmentSize-1] = 7
	assert.Equal(t, "the owner's write", view[segmentSize-1], 7)

	assert.Error(t, assert.Err(mmap.MapSegment(fd, segmentSize, mmap.Writable)), unix.EPERM, "map")
	assert.Error(t, assert.Err(unix.Pwrite(fd, []byte{1}, 0)), unix.EPERM, "")
	assert.Error(t, unix.Mprotect(view, unix.PROT_READ|unix.PROT_WRITE), unix.EACCES, "")
}

func TestMapSegmentRejectsUnsealedOrShortFile(t *testing.T) {
	_, fd := newSegment(t, mmap.Writable)
	unsealed := assert.Must(unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC))(t)
	defer func() { assert.OK(t, unix.Close(unsealed)) }()
	assert.OK(t, unix.Ftruncate(unsealed, segmentSize))
	for _, test := range []struct {
		fd, size int
		cause    string
	}{
		{unsealed, segmentSize, "not a sealed memfd"},
		{-1, segmentSize, "not a sealed memfd"},
		{fd, segmentSize + 1, "not 10001"},
		{fd, 0, "not 0"},
	} {
		if _, err := mmap.MapSegment(test.fd, test.size, mmap.ReadOnly); !strings.Contains(fmt.Sprint(err), test.cause) {
			t.Errorf("actual error %v, expected %q", err, test.cause)
		}
	}
}

func TestUnshareIsolatesOnlyTheGivenPages(t *testing.T) {
	s, fd := newSegment(t, mmap.Writable)
	pageSize := os.Getpagesize()
	own, peer := s.Bytes()[pageSize-3:][:4], mapSegment(t, fd, mmap.Writable)[pageSize-3:][:4]
	peer[0] = 1
	assert.OK(t, s.Unshare(0, pageSize))
	peer[1], own[2], peer[3] = 2, 3, 4
	assert.Equal(t, "the owner's and the peer's bytes", [][]byte{own, peer}, [][]byte{{1, 0, 3, 4}, {1, 2, 0, 4}})
}

func TestPopulate(t *testing.T) {
	page := os.Getpagesize()
	mem := assert.Must(unix.Mmap(-1, 0, 4*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))(t)
	defer func() { assert.OK(t, unix.Munmap(mem)) }()
	assert.SkipUnless(t, "Linux 5.14", unix.Madvise(mem[3*page:], unix.MADV_POPULATE_READ) == nil)
	assert.OK(t, errors.Join(unix.Mprotect(mem[2*page:], unix.PROT_READ), unix.Mprotect(mem[3*page:], unix.PROT_NONE)))

	assert.OK(t, mmap.Populate(mem[page-1:page+1], true))
	resident := make([]byte, 2)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(memutil.Addr(mem)), uintptr(2*page), uintptr(unsafe.Pointer(&resident[0])))
	assert.Equal(t, "mincore's error, and the pages resident", []any{errno, resident}, []any{unix.Errno(0), []byte{1, 1}})

	assert.OK(t, mmap.Populate(mem[:3*page], false))
	assert.Error(t, mmap.Populate(mem[:2*page+1], true), unix.EINVAL, "not all writable")
	assert.Error(t, mmap.Populate(mem[:3*page+1], false), unix.EINVAL, "not all readable")
}
