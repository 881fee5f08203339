//go:build lab

package lab_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// testSoak runs a soak of rxe against the software HCA at MTU 1024, and otherwise against rxe
// itself.
func testSoak(t *testing.T, g *guest) {
	bin, args := buildCommand(t, "cmd/dpeng"), "soak -D 4 -q 2 -s 128k"
	if g.mtu == 1024 {
		args += fmt.Sprintf(" --wait 2m --peers %v,%v", ipv4.host, ipv4.guest)
	}
	wait := g.startJob(t, bin+" "+args+" -d rxe0")
	if g.mtu == 1024 {
		t.Log(g.host.Run(bin, strings.Fields(args)...))
	}
	readLog := wait()
	t.Log(readLog)
	assert.Equal(t, "clean", strings.Contains(readLog, "clean after"), true)
}
