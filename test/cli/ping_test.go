package cli_test

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// forEachPingServer starts a server on each link type, and calls test with the prefix of
// a client's command line.
func forEachPingServer(t *testing.T, args string, test func(t *testing.T, server *process, client string)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, device string) {
		server := startCommand(t, "ping --listen -d "+device+" "+args)
		server.waitForOutput(&server.stderr, "listening")
		host, isUDP := strings.CutPrefix(device, "udp:")
		if !isUDP {
			host = "localhost"
		}
		test(t, server, "ping "+host+" -d "+client)
	})
}

func TestPingPrintsTextAndJSON(t *testing.T) {
	forEachPingServer(t, "-C 5", func(t *testing.T, server *process, client string) {
		startCommand(t, client+" -p 9").expectExit(1, "nothing listens there")
		p := startCommand(t, client+" -C 3 -S 9k").expectExit(0, "")
		p.waitForOutput(&p.stdout, `^(9216 bytes from \S+:7174: ping \d, [\d.]+ µs\n){3}3 pings verified, MTU 4096, min/mean/max \S+ µs\n$`)

		var result struct {
			Format, Pings, Size int
			Remote              netip.AddrPort
		}
		startCommand(t, client+" -C 2 --json").expectExit(0, "").decodeJSON(&result)
		assert.Equal(t, "result", []int{result.Format, result.Pings, result.Size, int(result.Remote.Port())}, []int{1, 2, 64, 7174})
		server.expectExit(0, "pings=2")
	})
}

func TestPingHandlesInterruptOfClientAndServer(t *testing.T) {
	forEachPingServer(t, "", func(t *testing.T, server *process, client string) {
		p := startCommand(t, client)
		p.waitForOutput(&p.stdout, "ping 1,")
		p.interrupt()
		p.expectExit(0, "").waitForOutput(&p.stdout, "pings verified")
		server.waitForOutput(&server.stderr, "client done")

		p = startCommand(t, client+" --interval 1ms")
		p.waitForOutput(&p.stdout, "ping 1,")
		server.interrupt()
		server.expectExit(0, "")
		p.expectExit(1, "disconnected by the peer")
	})
}

func TestPingFailsWhenServerIsKilled(t *testing.T) {
	fabric := " -d " + enginetest.NewShmDeviceName()
	for range 2 { // The service port is available again immediately.
		server := startCommand(t, "ping --listen"+fabric)
		server.waitForOutput(&server.stderr, "listening")
		startCommand(t, "ping --listen"+fabric).expectExit(1, "address in use")
		p := startCommand(t, "ping localhost --interval 1ms"+fabric)
		p.waitForOutput(&p.stdout, "ping 1,")
		server.sendSignal(server.cmd.Process.Pid, syscall.SIGKILL)
		server.expectExit(-1, "")
		p.expectExit(1, "dpeng: ping ").waitForOutput(&p.stdout, "pings verified")
	}
}

func TestPingTimesOutWhileServerIsSuspended(t *testing.T) {
	forEachPingServer(t, "", func(t *testing.T, server *process, client string) {
		server.sendSignal(server.cmd.Process.Pid, syscall.SIGSTOP)
		waitUntil(t, "the server to stop", func() bool { return strings.HasPrefix(readProcStatus(server.cmd.Process.Pid, "State"), "T") })
		startCommand(t, client+" --timeout 100ms").expectExit(1, "the peer does not answer")
		server.sendSignal(server.cmd.Process.Pid, syscall.SIGCONT)
		startCommand(t, client+" -C 1").expectExit(0, "")
	})
}

func TestPingRejectsInvalidArguments(t *testing.T) {
	for args, expectedMessage := range map[string]string{
		"":                    "name the host",
		"localhost localhost": "unexpected argument",
		"localhost:7174":      "give that with -p",
		"localhost -S 2m":     "1MiB or less",
		"localhost -C 0":      "1 or more",
		"localhost -x 1":      "the route",
		"--listen --json":     "for the client",
	} {
		startCommand(t, "ping -d "+enginetest.NewShmDeviceName()+" "+args).expectExit(2, expectedMessage)
	}
}
