package shm

import (
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// prefetchForWrite is for a sender that fills a long record incrementally. Given the
// unwritten rest of the record, it prefetches a few cache lines further ahead for writing,
// and returns the number of bytes after which to call it again. A core has only a few
// outstanding line requests, and drops prefetches beyond those.
func prefetchForWrite(unwritten []byte) (intervalBytes int) {
	const distance, lineCount = 1 << 10, 3
	memutil.PrefetchLinesForWrite(memutil.Addr(unwritten)+distance, lineCount)
	return lineCount * ring.CacheLine
}
