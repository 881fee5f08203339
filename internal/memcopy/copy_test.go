package memcopy_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/cpu"

	"github.com/dpeng/dpeng/internal/memcopy"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

func TestCopyWritesExactlyTheSourceBytes(t *testing.T) {
	const bufferSize = 1 << 19
	var arena mmap.Arena
	mem, err := arena.Alloc(2 * bufferSize)
	assert.OK(t, err)
	defer func() { assert.OK(t, arena.Close()) }()
	src, dst := mem[:bufferSize], mem[bufferSize:]
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)

	for _, n := range []int{0, 1, 8191, 8192, 8193, 32 << 10, 100_001, 256 << 10, 300_001} {
		for _, off := range []int{0, 1, ring.CacheLine} {
			expected := make([]byte, bufferSize)
			copy(expected[off:], src[:n])
			for name, copyFunc := range map[string]func(dst, src []byte){"Copy": memcopy.Copy, "AdaptiveCopier": copyUntilFirstTrial} {
				clear(dst)
				if copyFunc(dst[off:], src[:n]); !bytes.Equal(dst, expected) {
					t.Errorf("%s of %d bytes to offset %d: wrong result", name, n, off)
				}
			}
		}
	}
}

// copyUntilFirstTrial repeats the copy until an AdaptiveCopier's first trial, which is
// non-temporal.
func copyUntilFirstTrial(dst, src []byte) {
	var c memcopy.AdaptiveCopier
	for range 64 {
		clear(dst[:len(src)])
		c.Copy(dst, src)
	}
}

func TestCopyWhileValid(t *testing.T) {
	for _, size := range []int{1, 255, 256, 257, 1023, 1024, 1025, 100_000} {
		for _, flags := range [][2]uint32{{1, 7}, {0, 1}, {1, 0}} {
			var first, second ring.Word32
			first.Store(flags[0])
			second.Store(flags[1])
			src, dst, expected := assert.RandomBytes(1, size), make([]byte, size+1), make([]byte, size+1)
			isValid := flags[0] != 0 && flags[1] != 0
			if isValid {
				copy(expected, src)
			}
			assert.Equal(t, "result", memcopy.CopyWhileValid(dst, src, &first, &second), isValid)
			assert.Equal(t, "dst is as expected", bytes.Equal(dst, expected), true)
		}
	}
}

// The flag lies in dst, so the copy itself zeroes it at a known offset.
func TestCopyWhileValidStopsAtTheChunkAfterInvalidation(t *testing.T) {
	const size, flagOffset, blockEnd, chunkEnd = 8 << 10, 2<<10 + 8, 2<<10 + 256, 3 << 10
	var aligned struct {
		_    uint32 // The flag in data must be aligned.
		data [size]byte
	}
	src, dst := bytes.Repeat([]byte{1}, size), aligned.data[:]
	clear(src[flagOffset:][:4])
	flag := ring.At32(dst[flagOffset:])
	flag.Store(1)
	assert.Equal(t, "result", memcopy.CopyWhileValid(dst, src, flag, flag), false)
	expectedLength := chunkEnd
	if cpu.X86.HasAVX2 {
		expectedLength = blockEnd
	}
	assert.Equal(t, "bytes copied", bytes.LastIndexByte(dst, 1)+1, expectedLength)
}
