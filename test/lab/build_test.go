//go:build lab

package lab_test

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// buildCommand builds a command of this module, such as "cmd/dpeng", with the tag verbs. The
// returned path is valid on the host and in a guest.
func buildCommand(t *testing.T, pkg string) string {
	t.Helper()
	return runGoTool(t, pkg, "build")
}

// buildTests is like buildCommand, for a package's test binary.
func buildTests(t *testing.T, pkg string, flags ...string) string {
	t.Helper()
	return runGoTool(t, pkg, append([]string{"test", "-c"}, flags...)...)
}

func runGoTool(t *testing.T, pkg string, args ...string) string {
	t.Helper()
	assert.SkipUnless(t, "gcc", assert.Err(exec.LookPath("gcc")) == nil)
	for _, header := range []string{"infiniband/verbs.h", "infiniband/umad.h", "rdma/rdma_cma.h"} {
		assert.SkipUnless(t, header, fileExists("/usr/include/"+header))
	}
	path := filepath.Join(t.TempDir(), filepath.Base(pkg))
	cmd := exec.Command("go", append(args, "-tags", "verbs", "-o", path, "../../"+pkg)...)
	cmd.Stderr = t.Output()
	assert.OK(t, cmd.Run())
	return path
}
