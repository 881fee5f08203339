// Package memutil provides address arithmetic, typed views of byte slices, and cache
// prefetch instructions.
package memutil

import "math/bits"

// CeilPow2 returns the smallest power of two that is at least n, for n > 0.
func CeilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

// AlignUp rounds n up to a multiple of align, a power of two.
func AlignUp(n, align int) int { return (n + align - 1) &^ (align - 1) }

// PrefetchLine starts to fetch the cache line at addr. It never faults.
func PrefetchLine(addr uint64)

// PrefetchLines is PrefetchLine for lineCount >= 1 consecutive lines.
func PrefetchLines(addr uint64, lineCount int)

// PrefetchLinesForWrite is PrefetchLines that also requests exclusive ownership of the lines.
func PrefetchLinesForWrite(addr uint64, lineCount int)
