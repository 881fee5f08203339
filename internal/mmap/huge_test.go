package mmap

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

func TestHugePages(t *testing.T) {
	s := assert.Must(NewSegment("huge", 2*hugePage+ring.CacheLine, ReadOnly))(t)
	defer func() { assert.OK(t, s.Close()) }()
	assert.Equal(t, "offset in a huge page", memutil.Addr(s.Bytes())%hugePage, 0)
	s.UseHugePages()
	s.Bytes()[2*hugePage+ring.CacheLine-1] = 1

	_, mapping, _ := strings.Cut(string(assert.Must(os.ReadFile("/proc/self/smaps"))(t)), fmt.Sprintf("\n%x-", memutil.Addr(s.Bytes())))
	_, field, _ := strings.Cut(mapping, "ShmemPmdMapped:")
	if strings.HasPrefix(strings.TrimSpace(field), "4096 kB") {
		return
	}
	if err := unix.Madvise(s.Bytes()[:2*hugePage], unix.MADV_COLLAPSE); err != nil || os.Getpagesize() != 4096 {
		t.Skip("the system has no huge pages to give:", err)
	}
	t.Errorf("the system has huge pages, and the segment actual none: %.30s", field)
}
