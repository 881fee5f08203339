//go:build lab

// Package lab_test runs the software HCA and hw/verbs against Linux's Soft-RoCE in a virtual
// machine. A test starts shell jobs in the guest by writing files to a shared directory, and
// exchanges RoCE packets with the guest over a tap interface in a private network namespace.
// See docs/lab.md.
package lab_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// A family holds the IPv4 or IPv6 addresses that rxe-guest assigns to the host and the guest.
type family struct {
	name        string
	host, guest netip.Addr
	gidIndex    string // a guest shell variable that holds the GID index of guest
}

var (
	ipv4     = family{"IPv4", netip.MustParseAddr("10.77.0.1"), netip.MustParseAddr("10.77.0.11"), "$GID4"}
	ipv6     = family{"IPv6", netip.MustParseAddr("fd77::1"), netip.MustParseAddr("fd77::11"), "$GID6"}
	families = []family{ipv4, ipv6}
)

// A link is an interface MTU, and the RoCE MTU that both stacks must derive from it.
type link struct {
	interfaceMTU int
	mtu          hw.MTU
}

// TestKernel boots one guest for each link, and runs every group of tests on it.
func TestKernel(t *testing.T) {
	for _, l := range []link{{1500, 1024}, {9000, 4096}} {
		t.Run(fmt.Sprint("MTU", l.interfaceMTU), func(t *testing.T) {
			hwtest.CheckLeaks(t)
			g := bootGuest(t, l)
			t.Run("Pingpong", func(t *testing.T) { testPingpong(t, g) })
			t.Run("Verbs", func(t *testing.T) { testVerbs(t, g) })
			t.Run("Soak", func(t *testing.T) { testSoak(t, g) })
		})
	}
}
