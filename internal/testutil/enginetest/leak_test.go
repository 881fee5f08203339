package enginetest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func blockForEver() { <-make(chan int) }

func blockUntilClosed(channel chan int) { <-channel }

// The test leaks a goroutine, so this package cannot use Main.
func TestLeakProfileReportsOnlyUnreachableBlockedGoroutine(t *testing.T) {
	reachable := make(chan int)
	defer close(reachable)
	go blockUntilClosed(reachable)
	go blockForEver()
	var report string
	assert.WaitUntil(t, "the leak to be reported", func() bool {
		report = fmt.Sprint(checkGoroutineLeakProfile())
		return strings.Contains(report, "blockForEver")
	})
	assert.Equal(t, "the reachable goroutine is reported", strings.Contains(report, "blockUntilClosed"), false)
}
