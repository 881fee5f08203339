package process

import (
	"fmt"
	"os"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// usage counts a process's resources.
type usage struct{ descriptors, mappings, goroutines int }

func (c *child) formatProcPath(name string) string {
	return fmt.Sprintf("/proc/%d/%s", c.cmd.Process.Pid, name)
}

func (c *child) getUsage() usage {
	c.t.Helper()
	goroutines := call[Report](c, "GetReport", None{}).Goroutines
	return usage{len(assert.Must(os.ReadDir(c.formatProcPath("fd")))(c.t)), len(c.listMappings()), goroutines}
}

// waitForUsage waits until no count of the child's exceeds that in before.
func (c *child) waitForUsage(before usage) {
	c.t.Helper()
	var now usage
	defer func() {
		if c.t.Failed() {
			c.t.Logf("the child's usage was %+v, and is now %+v", before, now)
		}
	}()
	assert.WaitUntil(c.t, "the child to free its resources", func() bool {
		now = c.getUsage()
		return now.descriptors <= before.descriptors && now.mappings <= before.mappings && now.goroutines <= before.goroutines
	})
}
