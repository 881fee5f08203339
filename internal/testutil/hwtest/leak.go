package hwtest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// CheckLeaks fails the test if, after all later-registered cleanups have run, the process has
// more open descriptors or dpeng mappings than at the call. Call it first, and only in tests
// that do not run in parallel.
func CheckLeaks(tb testing.TB) {
	tb.Helper()
	startNetpoller(tb)
	checkGrowth(tb, "descriptors", listDescriptors)
	checkGrowth(tb, "mappings", listMappings)
}

func checkGrowth(tb testing.TB, what string, list func(testing.TB) []string) {
	tb.Helper()
	before := list(tb)
	tb.Cleanup(func() {
		tb.Helper()
		after := list(tb)
		if leaked := len(after) - len(before); leaked > 0 {
			added := slices.DeleteFunc(after, func(s string) bool { return slices.Contains(before, s) })
			tb.Errorf("leaked %s: %d, among\n%s", what, leaked, strings.Join(added, "\n"))
		}
	})
}

// startNetpoller makes the runtime open the netpoller's descriptors, which it never closes.
func startNetpoller(tb testing.TB) {
	tb.Helper()
	r, w, err := os.Pipe()
	must(tb, err)
	must(tb, r.Close())
	must(tb, w.Close())
}

func listDescriptors(tb testing.TB) []string {
	tb.Helper()
	const dir = "/proc/self/fd"
	entries, err := os.ReadDir(dir)
	must(tb, err)
	var open []string
	for _, e := range entries {
		// The descriptor that listed the directory is already closed.
		if target, err := os.Readlink(filepath.Join(dir, e.Name())); err == nil {
			open = append(open, e.Name()+" -> "+target)
		}
	}
	return open
}

func listMappings(tb testing.TB) []string {
	tb.Helper()
	maps, err := os.ReadFile("/proc/self/maps")
	must(tb, err)
	return slices.DeleteFunc(strings.Split(string(maps), "\n"), func(line string) bool {
		return !strings.Contains(line, "memfd:dpeng")
	})
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}
