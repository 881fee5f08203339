package cli_test

import (
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// waitForResult waits for a run with --json, and returns its only result.
func (p *process) waitForResult() map[string]any {
	p.t.Helper()
	results := p.expectExit(0, "").decodeReport().Results
	assert.Equal(p.t, "results", len(results), 1)
	return results[0]
}

func TestBenchRunsAgainstChildProcessOnUDP(t *testing.T) {
	for _, device := range []string{"udp", "udp:127.0.0.1:0", "shm,udp:lo:0 -i 2"} {
		r := startCommand(t, "bench write-bw --json --verify -n 50 -d "+device).waitForResult()
		assert.Equal[any](t, device+": iterations", r["iterations"], 50.0)
	}
}

func TestBenchConnectsWithRDMACM(t *testing.T) {
	a, b := netlab.NewHostPair(t, 1500)
	for _, device := range []string{"shm", "udp", "udp:eth0"} {
		r := startOnHost(t, a, "bench send-bw -R -b -q 3 --json --verify -n 50 -d "+device).waitForResult()
		assert.Equal[any](t, device+": iterations", r["iterations"], 300.0)
	}
	_, serverArgs := startServerOnHost(t, b, "-d udp:eth0")
	startOnHost(t, a, "bench read-lat -R --verify -n 50 -m 512 -d udp:eth0"+serverArgs).expectExit(0, "")
}

func TestBenchNegotiatesMTUBetweenDifferentPorts(t *testing.T) {
	for _, device := range []string{" -d udp:eth0", " -d eth:eth0"} {
		t.Run(device[4:], func(t *testing.T) {
			large, small := netlab.NewHostPair(t, 9000)
			small.Run("ip", "link", "set", "eth0", "mtu", "1500")
			_, toSmall := startServerOnHost(t, small, device)
			startOnHost(t, large, "bench send-bw -c UD"+device+toSmall).expectExit(2, "of at most 1024")
			startOnHost(t, large, "bench send-bw -m 4096"+device+toSmall).expectExit(2, "which is 1024: lower it")
			startOnHost(t, large, "bench write-bw --verify -n 20"+device+toSmall).expectExit(0, "")
		})
		t.Run(device[4:]+" reversed", func(t *testing.T) {
			large, small := netlab.NewHostPair(t, 9000)
			small.Run("ip", "link", "set", "eth0", "mtu", "1500")
			_, toLarge := startServerOnHost(t, large, device)
			startOnHost(t, small, "bench read-bw --verify -n 20"+device+toLarge).expectExit(0, "")
		})
	}
}

// dropUDP makes a host drop the RoCEv2 packets that match an nftables expression.
func dropUDP(host netlab.Interface, match string) {
	host.Run("nft", "table inet t { chain in { type filter hook input priority 0; udp dport 4791 "+match+" drop; }; }")
}

func TestBenchReportsLossAndRetransmits(t *testing.T) {
	client, server := netlab.NewHostPair(t, 1500)
	dropUDP(server, "numgen inc mod 10 == 5")
	_, serverArgs := startServerOnHost(t, server, "-d udp:eth0")
	run := func(args string) map[string]any {
		return startOnHost(t, client, "bench --json -d udp:eth0 -s 64 "+args+serverArgs).waitForResult()
	}
	// With one outstanding request, GSO and GRO cannot coalesce packets.
	if r := run("send-bw -t 1 -n 50"); r["iterations"] != 50.0 || r["retransmits"] == 0.0 {
		t.Errorf("RC had %v iterations and %v retransmits, expected 50 and more than 0", r["iterations"], r["retransmits"])
	}
	for _, args := range []string{"send-bw -t 1 -n 20 -c UD", "write-bw -t 1 -n 20 -c UC", "send-lat -n 20 -c UC"} {
		if r := run(args); r["lost"] == 0.0 || r["lost"].(float64)+r["iterations"].(float64) != 20 {
			t.Errorf("%s: %v arrived and %v were lost, expected some of 20 lost", args, r["iterations"], r["lost"])
		}
	}
}

func TestTotalPacketLossFailsRun(t *testing.T) {
	client, server := netlab.NewHostPair(t, 1500)
	dropUDP(server, "")
	_, serverArgs := startServerOnHost(t, server, "-d udp:eth0")
	for _, typ := range []string{"UD", "RC"} {
		startOnHost(t, client, "bench send-bw -d udp:eth0 -n 5 -s 64 -c "+typ+serverArgs).expectExit(1, `"udp:eth0" can reach each other`)
	}
}
