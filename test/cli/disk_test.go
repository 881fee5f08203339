package cli_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// RLIMIT_FSIZE simulates a full disk, which would require root.
func TestFailedWritePreservesExistingFile(t *testing.T) {
	t.Chdir(t.TempDir())
	startCommand(t, "bench send-bw -s 64 -n 10 --hlog run.hlog").expectExit(0, "")
	log := assert.Must(os.ReadFile("run.hlog"))(t)
	writeFile(t, "page.html", "old")
	assert.OK(t, os.Symlink("page.html", "link.html"))
	assert.OK(t, unix.Mkfifo("input", 0o600))

	// The command blocks on the FIFO, so the limit is set before it writes.
	p := startCommand(t, "report input -o link.html")
	assert.SetResourceLimit(t, p.cmd.Process.Pid, unix.RLIMIT_FSIZE, 100)
	writeFile(t, "input", string(log))
	p.expectExit(1, "cannot write link.html")
	assert.Equal(t, "the page", string(assert.Must(os.ReadFile("page.html"))(t)), "old")
	assert.Equal(t, "files", len(assert.Must(os.ReadDir("."))(t)), 4)

	startCommand(t, "report run.hlog -o link.html").expectExit(0, "wrote")
	assert.Contains(t, string(assert.Must(os.ReadFile("page.html"))(t)), "</html>")
	startCommand(t, "report run.hlog -o /dev/null").expectExit(0, "wrote")
}
