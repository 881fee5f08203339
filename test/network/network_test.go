// Package network_test runs dpeng between two network namespaces, over links that
// segment, merge and lose packets as real ones do. It needs root.
package network_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// Arguments of ethtool -K. By default a veth delivers an offloaded send unsegmented, so its
// individual packets never appear on the link.
const (
	// softwareSegmentation makes the kernel segment each send, and number the IPv4 IDs.
	softwareSegmentation = "tx-udp-segmentation off"
	// noOffload also disables checksum offload, without which some kernels reject segmentation.
	noOffload = softwareSegmentation + " tx off"
	// receiveCoalescing makes the receiver merge the packets with GRO.
	receiveCoalescing = softwareSegmentation + " tso off gro on"
)

// A network is two hosts on one link.
type network struct {
	t              *testing.T
	client, server netlab.Interface
}

func newNetwork(t *testing.T, mtu int, offloads string) *network {
	t.Helper()
	hwtest.CheckLeaks(t)
	n := &network{t: t}
	n.client, n.server = netlab.NewHostPair(t, mtu)
	if offloads != "" {
		for _, e := range n.ends() {
			e.Run("ethtool", append([]string{"-K", e.Name}, strings.Fields(offloads)...)...)
		}
	}
	return n
}

func (n *network) ends() []netlab.Interface { return []netlab.Interface{n.client, n.server} }

// nftables expressions that match each version of RoCE.
const (
	roceV1 = "ether type 0x8915"
	roceV2 = "udp dport 4791"
)

// addIngressRule applies action to the packets that arrive at e and satisfy match. It returns
// a function that counts them.
func addIngressRule(t *testing.T, e netlab.Interface, match, action string) (count func() int) {
	t.Helper()
	e.Run("nft", fmt.Sprintf(`table netdev %s {
		counter matched {}
		chain in { type filter hook ingress device %[1]s priority 0; %s counter name matched %s; }
	}`, e.Name, match, action))
	return func() (packets int) {
		t.Helper()
		_, text, _ := strings.Cut(e.Run("nft", "list counter netdev "+e.Name+" matched"), "packets")
		assert.Must(fmt.Sscan(text, &packets))(t)
		return packets
	}
}

// expectPackets applies action on both hosts, and fails the test unless both have received a
// matching packet by its end.
func (n *network) expectPackets(match, action string) {
	n.t.Helper()
	for _, e := range n.ends() {
		count := addIngressRule(n.t, e, match, action)
		n.t.Cleanup(func() {
			if count() == 0 {
				n.t.Errorf("no packet with %q arrived at %v", match, e.Addr(netlab.IPv4))
			}
		})
	}
}

// dropRandomly drops a percentage of the matching packets, in both directions.
func (n *network) dropRandomly(match string, percent int) {
	n.t.Helper()
	n.expectPackets(fmt.Sprintf("%s numgen random mod 100 < %d", match, percent), "drop")
}
