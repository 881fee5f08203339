package netlab

import (
	"os/exec"
	"strings"
	"syscall"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// Start starts cmd in the host. cmd is killed when the test ends or its process exits.
func (h *Host) Start(cmd *exec.Cmd) {
	h.tb.Helper()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	h.Do(func() { assert.OK(h.tb, cmd.Start()) })
	h.tb.Cleanup(func() {
		// Both fail if the test has waited already.
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
}

// Run runs tool in the host, and returns its output. The tool must succeed. If it is not
// installed, the test is skipped as by [assert.SkipUnless].
func (h *Host) Run(tool string, args ...string) string {
	h.tb.Helper()
	var out strings.Builder
	cmd := exec.Command(tool, args...)
	assert.SkipUnless(h.tb, tool, cmd.Err == nil)
	cmd.Stdout, cmd.Stderr = &out, &out
	h.Start(cmd)
	if err := cmd.Wait(); err != nil {
		h.tb.Fatalf("%v: %v\n%s", cmd.Args, err, &out)
	}
	return out.String()
}
