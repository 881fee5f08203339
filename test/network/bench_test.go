package network_test

import (
	"testing"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// iterations of 16 KiB are enough packets that a loss rate of 1% almost certainly drops one.
const iterations = 200

func TestBench(t *testing.T) {
	b := buildProgram(t)
	t.Run("Links", b.testLinks)
	t.Run("DifferentMTUs", b.testDifferentMTUs)
	t.Run("SharedAddress", b.testSharedAddress)
	t.Run("Firewall", b.testFirewall)
}

func (b program) testLinks(t *testing.T) {
	var all []string
	for _, test := range bench.Tests() {
		all = append(all, string(test))
	}
	// A run in both directions sends every kind of packet both ways.
	basicRuns := []string{"send-lat -s 5000", "write-bw -b", "read-bw", "atomic-lat"}
	unreliable := append([]string{"send-lat -c UD -s 1024", "write-lat -c UC -s 5000"}, basicRuns...)
	lossy := []string{"send-bw -b -s 16k", "write-bw -s 16k", "read-bw -s 16k", "atomic-bw"}

	for _, c := range []struct {
		name     string
		device   deviceNamer
		mtu      int
		offloads string
		runs     []string
		match    string // an nftables expression for a packet that each host must receive
		loss     int    // percentage of those packets that is dropped
	}{
		{"IPv4", udp4, 1500, softwareSegmentation, all, roceV2 + " ip id 1-63 ip length <= 1500", 0},
		{"IPv4 offloaded", udp4, 1500, "", unreliable, roceV2 + " meta length > 1500", 0},
		{"IPv4 bare", udp4, 1500, noOffload, basicRuns, roceV2 + " ip length 1024-1500", 0},
		{"IPv4 merged", udp4, 1500, receiveCoalescing, basicRuns, roceV2 + " meta length > 1500", 0},
		{"IPv4 jumbo", udp4, 9000, softwareSegmentation, basicRuns, roceV2 + " ip id 1-63 ip length 4096-9000", 0},
		{"IPv6", udp6, 1500, softwareSegmentation, unreliable, roceV2 + " ip6 length 1024-1500", 0},
		{"IPv6 jumbo", udp6, 9000, noOffload, basicRuns, roceV2 + " ip6 length 4096-9000", 0},
		{"eth", eth, 1500, noOffload, unreliable, roceV1, 0},
		{"eth jumbo", eth, 9000, noOffload, basicRuns, roceV1 + " meta length > 4096", 0},
		{"IPv4 losing 1%", udp4, 1500, softwareSegmentation, lossy, roceV2, 1},
		{"IPv6 losing 10%", udp6, 9000, softwareSegmentation, lossy, roceV2, 10},
		{"eth losing 1%", eth, 1500, noOffload, lossy, roceV1, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := newNetwork(t, c.mtu, c.offloads)
			if c.loss > 0 {
				n.dropRandomly(c.match, c.loss)
			} else {
				n.expectPackets(c.match, "accept")
			}
			b.startServer(t, n.server, c.device)
			for _, run := range c.runs {
				b.startClient(n, c.device, run).expectSuccess()
			}
		})
	}
}

// The hosts negotiate the smaller MTU, and reject a larger -m.
func (b program) testDifferentMTUs(t *testing.T) {
	for i, name := range []string{"client", "server"} {
		t.Run("smaller at the "+name, func(t *testing.T) {
			n := newNetwork(t, 9000, softwareSegmentation)
			small := n.ends()[i]
			assert.OK(t, small.Netlink.LinkSetMTU(small.Link(small.Name), 1500))
			b.startServer(t, n.server, udp4)
			b.startClient(n, udp4, "write-bw -b").expectSuccess()
			b.startClient(n, udp4, "read-bw").expectSuccess()
			b.startClient(n, udp4, "write-bw -m 4096").expectFailure(2, "MTU")
		})
	}
}

// The standard port of the clients' address is in use. The server accepts one client at a time.
func (b program) testSharedAddress(t *testing.T) {
	n := newNetwork(t, 1500, softwareSegmentation)
	b.startServer(t, n.server, udp4)
	holder := openNode(t, n.client, make([]byte, 1))
	b.startClient(n, udp4, "write-bw").expectFailure(1, udp4(n.client)+":0")
	anyPort := func(e netlab.Interface) string { return udp4(e) + ":0" }
	for _, run := range []string{"write-bw -b", "read-bw", "send-lat -c UD"} {
		b.startClient(n, anyPort, run).expectSuccess()
	}
	assert.Equal(t, "packets to the standard port", holder.Counters().PacketsReceived, 0)
}

// TCP works between the hosts, but every RoCE packet is dropped.
func (b program) testFirewall(t *testing.T) {
	n := newNetwork(t, 1500, softwareSegmentation)
	addIngressRule(t, n.server, roceV2, "drop")
	b.startServer(t, n.server, udp4)
	b.startClient(n, udp4, "write-bw").expectFailure(1, "retries exhausted")
}
