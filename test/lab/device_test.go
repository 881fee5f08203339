//go:build lab

package lab_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// TestDeviceConformance runs the conformance suite on the guest's rxe0: one test in
// eight, unless DPENG_MATRIX=full.
func TestDeviceConformance(t *testing.T) {
	t.Parallel()
	tests := buildTests(t, "hw/verbs")
	g := bootGuest(t, link{1500, 1024})
	if os.Getenv("DPENG_MATRIX") != "full" {
		tests += " -sample 8"
	}
	g.runTests(t, tests+" -device rxe0 -test.run Conformance")
}

// TestDevice runs the other tests of hw/verbs, and the dpeng command, in a guest.
func TestDevice(t *testing.T) {
	t.Parallel()
	dpeng, tests := buildCommand(t, "cmd/dpeng"), buildTests(t, "hw/verbs", "-race")
	g := bootGuest(t, link{1500, 1024})
	t.Run("Devices", func(t *testing.T) { testDevices(t, g, dpeng) })
	t.Run("Errors", func(t *testing.T) { testErrors(t, g, dpeng) })
	t.Run("Bench/GuestServes", func(t *testing.T) { testGuestServes(t, g, dpeng) })
	t.Run("Bench/HostServes", func(t *testing.T) { testHostServes(t, g, dpeng) })
	t.Run("Ping", func(t *testing.T) { testDevicePing(t, g, dpeng) })
	t.Run("Package", func(t *testing.T) { g.runTests(t, tests+" -device rxe0 -disposable -test.skip Conformance") })
	t.Run("Removal", func(t *testing.T) { testRemoval(t, g, dpeng) }) // Last, because it deletes rxe0.
}

// runTests runs a test binary, and times out only if its output stalls. No top-level test may
// be skipped.
func (g *guest) runTests(t *testing.T, command string) {
	t.Helper()
	job := g.launchJob(t, command+" -test.v")
	for out := ""; !job.hasExited(); out = job.output() {
		g.waitUntil(t, "the next test", func() bool { return job.hasExited() || job.output() != out })
	}
	out := job.wait()
	assert.Equal(t, "top-level tests skipped", strings.Count(out, "\n--- SKIP"), 0)
	passed := strings.Count(out, "--- PASS")
	assert.Equal(t, "some passed", passed > 0, true)
	t.Logf("%d passed, %d skipped", passed, strings.Count(out, "--- SKIP"))
}

func testDevices(t *testing.T, g *guest, dpeng string) {
	const chosen = "10.77.0.11, RoCEv2 (default: routable before link-local, IPv4 unless the peer has IPv6)"
	assert.Contains(t, g.startJob(t, dpeng+" devices -v -d rxe0")(), "libibverbs", "active, Ethernet, MTU 1024", chosen)

	binaryWithoutCgo := filepath.Join(t.TempDir(), "dpeng")
	cmd := exec.Command("go", "build", "-o", binaryWithoutCgo, "../../cmd/dpeng")
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), t.Output()
	assert.OK(t, cmd.Run())
	assert.Contains(t, g.startJob(t, binaryWithoutCgo+" devices -v")(), "rxe0\n", "build with -tags verbs", chosen)
}

func testErrors(t *testing.T, g *guest, dpeng string) {
	const withoutCapabilities = "setpriv --bounding-set=-all "
	run := dpeng + " bench write-bw -d rxe0 -n 5 "
	for _, c := range []struct {
		name, command string
		expectedTexts []string
	}{
		{"locked memory", "ulimit -l 1024; " + withoutCapabilities + run + "-s 4M", []string{"bytes of locked memory", "its limit is 1048576", "ulimit -l"}},
		{"no access", "trap 'chmod 666 /dev/infiniband/uverbs0' EXIT; chmod 0 /dev/infiniband/uverbs0; " + withoutCapabilities + run,
			[]string{"/dev/infiniband/uverbs0", "give this user read and write access"}},
		{"no device files", `unshare -m sh -c "mount -t tmpfs none /dev/infiniband; ` + run + `"`, []string{"--device /dev/infiniband"}},
		{"no GID", `unshare -n sh -c "ip link set lo up; ` + run + `"`, []string{"no usable GID", "in this network namespace"}},
		{"beyond limits", run + "-s 16M", []string{"8388608"}},
		{"not a ConnectX", run + "--direct", []string{"needs an mlx5 or mlx4 adapter"}},
		{"no such device", dpeng + " bench write-bw -d mlx5_0", []string{"the kernel has rxe0"}},
	} {
		t.Run(c.name, func(t *testing.T) { assert.Contains(t, g.startJob(t, "! ("+c.command+")")(), c.expectedTexts...) })
	}
}

// testRemoval deletes the device after a benchmark has started sending packets.
func testRemoval(t *testing.T, g *guest, dpeng string) {
	assert.Contains(t, g.startJob(t, `sent() { echo $(</sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts); }
		before=$(sent); `+dpeng+` bench write-bw -d rxe0 -s 4k -D 100 &
		while (($(sent) < before + 5000)); do sleep 0.2; done
		rdma link delete rxe0; wait $!; echo "status $?"`)(), "rxe0 is lost because it was removed", "status 1")
}

// A benchRun is a client's command line, without the device and the server.
type benchRun struct {
	args string
	family
}

// benchRuns returns a run of every benchmark, alternating between IPv4 and IPv6 from
// families[first]. With -R, the client dials and the server listens.
func benchRuns(first int) (runs []benchRun) {
	for i, test := range bench.Tests() {
		size := " -s 5000"
		if strings.HasPrefix(string(test), "atomic") {
			size = ""
		}
		runs = append(runs, benchRun{string(test) + size, families[(first+i)%2]})
	}
	return append(runs,
		benchRun{"write-bw -s 5000 -R", ipv4}, benchRun{"read-lat -s 5000 -R", ipv6},
		benchRun{"send-lat -c UD -s 1024 --api direct", families[first]}, benchRun{"write-lat -c UC -s 3000 -e", families[1-first]})
}

const benchIterations = 100

func (r benchRun) command(device string, server any, port uint16) string {
	return fmt.Sprintf("bench %s -d %s -p %d -n %d --verify --json %v", r.args, device, port, benchIterations, server)
}

func checkReport(t *testing.T, output, client, server string) {
	t.Helper()
	report := assert.Must(bench.ReadReport(strings.NewReader(output)))(t)
	assert.Equal(t, "results", len(report.Results), 1)
	r := report.Results[0]
	assert.Equal(t, "verified, operations, and the two data paths",
		[]any{r.Verified, r.Iterations, r.RingFormat, r.ServerRingFormat}, []any{true, int64(benchIterations), client, server})
}

func testGuestServes(t *testing.T, g *guest, dpeng string) {
	port := g.newPort()
	server := g.serve(t, fmt.Sprint(dpeng, " bench --listen -d rxe0 -p ", port, " & echo $! >server.pid; wait $!"))
	for _, run := range benchRuns(0) {
		t.Run(run.name+"/"+run.args, func(t *testing.T) {
			checkReport(t, g.runOnHost(t, dpeng, run.command("udp:br0", run.guest, port)), "mlx5", "libibverbs")
		})
	}
	g.startJob(t, "kill $(<server.pid)")()
	server.wait()
}

func testHostServes(t *testing.T, g *guest, dpeng string) {
	port := g.newPort()
	server := g.serveOnHost(t, dpeng, fmt.Sprint("bench --listen -d udp:br0 -p ", port))
	for _, run := range benchRuns(1) {
		t.Run(run.name+"/"+run.args, func(t *testing.T) {
			checkReport(t, g.startJob(t, dpeng+" "+run.command("rxe0", run.host, port))(), "libibverbs", "mlx5")
		})
	}
	assert.OK(t, server.Process.Signal(os.Interrupt))
	assert.OK(t, server.Wait())
}

func testDevicePing(t *testing.T, g *guest, dpeng string) {
	const verified = "5 pings verified, MTU 1024"
	ping := fmt.Sprint("ping -C 5 -S 3000 -p ", g.newPort())
	inGuest := g.serve(t, dpeng+" "+ping+" --listen -d rxe0")
	assert.Contains(t, g.runOnHost(t, dpeng, fmt.Sprint(ping, " --timeout 1m -d udp:br0 ", ipv6.guest)), verified)
	inGuest.wait()

	onHost := g.serveOnHost(t, dpeng, ping+" --listen -d udp:br0")
	assert.Contains(t, g.startJob(t, fmt.Sprint(dpeng, " ", ping, " --timeout 1m -d rxe0 ", ipv4.host))(), verified)
	assert.OK(t, onHost.Wait())
}

// serve launches a dpeng server in the guest, and returns once it is listening.
func (g *guest) serve(t *testing.T, command string) job {
	t.Helper()
	server := g.launchJob(t, command)
	g.waitUntil(t, "the server to listen", func() bool { return strings.Contains(server.output(), "listening") })
	return server
}

// serveOnHost is like serve, on the host.
func (g *guest) serveOnHost(t *testing.T, dpeng, args string) *exec.Cmd {
	t.Helper()
	var log assert.Log
	server := exec.Command(dpeng, strings.Fields(args)...)
	server.Stderr = io.MultiWriter(&log, t.Output())
	g.host.Start(server)
	g.waitUntil(t, "the server to listen", func() bool { return log.HasLine("listening") })
	return server
}

// runOnHost runs dpeng, which must succeed, and returns its standard output.
func (g *guest) runOnHost(t *testing.T, dpeng, args string) string {
	t.Helper()
	var output strings.Builder
	cmd := exec.Command(dpeng, strings.Fields(args)...)
	cmd.Stdout, cmd.Stderr = &output, t.Output()
	g.host.Start(cmd)
	assert.OK(t, cmd.Wait())
	return output.String()
}
