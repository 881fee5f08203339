package network_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

// newTwoNICNetwork returns a network whose hosts are also joined by eth1, in the same
// subnets as eth0. The server has the same addresses on both, and the client's routes
// prefer eth0. metric is that of the client's routes through eth1.
func newTwoNICNetwork(t *testing.T, metric int) (n *network, client, server netlab.Interface) {
	n = newNetwork(t, 1500, "")
	client = netlab.Interface{Host: n.client.Host, Name: "eth1", MTU: 1500}
	server = netlab.Interface{Host: n.server.Host, Name: "eth1", MTU: 1500, Addrs: n.server.Addrs}
	netlab.AddVethPair(t, client, server)
	client.Addrs = []string{netlab.IPv4: "10.78.0.3/24", netlab.IPv6: "fd78::3/64"}
	client.Run("ip", "address", "add", client.Addrs[netlab.IPv4], "dev", "eth1", "metric", fmt.Sprint(metric))
	client.Run("ip", "address", "add", client.Addrs[netlab.IPv6], "dev", "eth1", "metric", fmt.Sprint(metric), "nodad")
	// Replies arrive on eth0. For IPv4, eth0 also replies to the ARP request itself.
	server.Run("ip", "neighbor", "add", "fd78::3", "dev", "eth0", "lladdr", porttest.MACOf(n.client).String())
	return n, client, server
}

// pathBetween returns the path from the GID of source on d to the standard port at target.
func pathBetween(d *porttest.Device, source, target netip.Addr) hw.Path {
	return hw.Path{Global: true, GIDIndex: uint8(slices.Index(d.PortInfo().GIDs, wire.GIDOf(source))), DGID: wire.GIDOf(target)}
}

func forEachFamily(t *testing.T, test func(t *testing.T, family int)) {
	for family, name := range []string{netlab.IPv4: "IPv4", netlab.IPv6: "IPv6"} {
		t.Run(name, func(t *testing.T) { test(t, family) })
	}
}

func TestPacketsLeaveThroughThePortsInterface(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family int) {
		for _, metric := range []int{256, 500} { // 256 is the default for IPv6.
			for _, byName := range []bool{true, false} {
				t.Run(fmt.Sprint("metric ", metric, " by name ", byName), func(t *testing.T) {
					n, client, server := newTwoNICNetwork(t, metric)
					countEth0, countEth1 := addIngressRule(t, n.server, roceV2, "accept"), addIngressRule(t, server, roceV2, "accept")
					name := "udp:eth1"
					if !byName {
						name = fmt.Sprint("udp:", client.Addr(family))
					}
					local, remote := porttest.Open(t, client.Host, name), porttest.Open(t, server.Host, fmt.Sprint("udp:", server.Addr(family)))
					from, to := local.NewUD(), remote.NewUD()
					from.Ping(pathBetween(local, client.Addr(family), server.Addr(family)), to)
					assert.Equal(t, "packets through eth0 and eth1", []int{countEth0(), countEth1()}, []int{0, 1})

					// The port still receives on other interfaces, and is the only one at its address.
					to.Ping(porttest.PathTo(wire.GIDOf(client.Addr(family))), from)
					sibling := porttest.Open(t, client.Host, fmt.Sprint("udp:", n.client.Addr(family))).NewUD()
					from.Ping(pathBetween(local, client.Addr(family), n.client.Addr(family)), sibling)
					sibling.Ping(porttest.PathTo(wire.GIDOf(client.Addr(family))), from)
					assert.Error(t, assert.Err(porttest.TryOpen(t, client.Host, name)), unix.EADDRINUSE, "")
				})
			}
		}
	})
}

func TestEgressFollowsRouteChanges(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family int) {
		n, client, server := newTwoNICNetwork(t, 500)
		target := netip.MustParseAddr([]string{netlab.IPv4: "10.99.0.1", netlab.IPv6: "fd99::1"}[family])
		server.AddAddr("lo", netip.PrefixFrom(target, target.BitLen()).String())
		changeRoute := func(verb, iface, metric string) {
			client.Run("ip", "route", verb, target.String(), "via", server.Addr(family).String(), "dev", iface, "metric", metric)
		}
		changeRoute("add", "eth0", "1")
		countEth0, countEth1 := addIngressRule(t, n.server, roceV2, "accept"), addIngressRule(t, server, roceV2, "accept")

		byName := porttest.Open(t, client.Host, "udp:eth1:0")
		assert.Error(t, byName.CheckPath(pathBetween(byName, client.Addr(family), target)), hw.ErrUnreachable, "eth1 has no route to "+target.String())

		// A less specific route must not divert the packets from eth0.
		client.Run("ip", "route", "add", "default", "via", server.Addr(family).String(), "dev", "eth1")
		from := porttest.Open(t, client.Host, fmt.Sprint("udp:", client.Addr(family))).NewUD()
		to := porttest.Open(t, server.Host, fmt.Sprint("udp:", target)).NewUD()
		dest := from.DestFor(to)
		waitForEgress := func(iface string, count func() int) {
			before := count()
			assert.WaitUntil(t, "a packet through "+iface, func() bool {
				from.Send(dest, "ping")
				return count() > before
			})
		}
		waitForEgress("eth0", countEth0)
		assert.Equal(t, "packets through eth1", countEth1(), 0)
		changeRoute("add", "eth1", "2")
		waitForEgress("eth1", countEth1)
		changeRoute("delete", "eth1", "2")
		waitForEgress("eth0", countEth0)

		// The server's address is on lo, as in a routed fabric.
		to.Ping(porttest.PathTo(from.Endpoint.GID), from)
	})
}

// recreateLink deletes the veth pair, calls whileDeleted, and creates the pair again with
// the same names and IP addresses.
func (n *network) recreateLink(whileDeleted func()) {
	assert.OK(n.t, n.client.Netlink.LinkDel(n.client.Link("eth0")))
	whileDeleted()
	netlab.AddVethPair(n.t, n.client, n.server)
}

func TestListenerSurvivesInterfaceRecreation(t *testing.T) {
	for _, link := range []string{"udp", "eth"} {
		t.Run(link, func(t *testing.T) {
			n := newNetwork(t, 1500, "")
			pingAt := n.startPingServer(link)
			for range 2 {
				n.recreateLink(func() {})
				for _, family := range []int{netlab.IPv4, netlab.IPv6} {
					assert.WaitUntil(t, "a successful ping", func() bool { return assert.Err(pingAt(n.server.Addr(family))) == nil })
				}
			}
		})
	}
}

func TestPortRecoversAfterInterfaceRecreation(t *testing.T) {
	for name, c := range map[string]struct {
		device func(netlab.Interface) string
		group  string
	}{
		"udp by name": {func(netlab.Interface) string { return "udp:eth0" }, "239.1.2.3"},
		"udp IPv4":    {udp4, "239.1.2.3"},
		"udp IPv6":    {udp6, "ff15::1"},
		"eth VLAN":    {func(netlab.Interface) string { return "eth:eth0:5" }, "ff15::1"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, 1500, "")
			local, remote := porttest.Open(t, n.client.Host, c.device(n.client)), porttest.Open(t, n.server.Host, c.device(n.server))
			from, to, group := local.NewUD(), remote.NewUD(), porttest.ParseGID(c.group)
			assert.OK(t, to.Join(group))
			dest := from.DestForPath(porttest.PathTo(group), hw.MulticastQPN)
			promiscuity, gids := n.server.Link("eth0").Attrs().Promisc, remote.PortInfo().GIDs

			n.recreateLink(func() {
				assert.WaitUntil(t, "the log of the loss", func() bool { return remote.Log.HasLine("lost its interface", "eth0") })
			})
			for _, d := range []*porttest.Device{local, remote} {
				assert.WaitUntil(t, "the log of the recovery", func() bool { return d.Log.HasLine("recovered its interface", "eth0") })
				d.WaitForPort("the port to be active", func(p hw.PortInfo) bool { return p.State == hw.PortActive && p.GIDs[0] != hw.GID{} })
			}
			for index, gid := range gids {
				if !wire.AddrOf(gid).IsLinkLocalUnicast() {
					remote.WaitForPort("a GID at its old index", func(p hw.PortInfo) bool { return p.GIDs[index] == gid })
				}
			}
			assert.Equal(t, "promiscuity", n.server.Link("eth0").Attrs().Promisc, promiscuity)
			from.Send(dest, "multicast")
			to.Expect("multicast")
			from.Ping(porttest.PathTo(remote.PortInfo().GIDs[0]), to)
		})
	}
}

func TestConnectionSurvivesItsAddressMovingToAnotherInterface(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family int) {
		n := newNetwork(t, 1500, "")
		c := n.connectRC([]deviceNamer{udp4, udp6}[family], nil)
		assert.OK(t, n.client.Netlink.LinkDel(n.client.Link("eth0")))
		c.local.WaitForPort("the GID to be removed", func(p hw.PortInfo) bool { return p.GIDs[0] == hw.GID{} })
		c.from.Send(nil, "sent during the outage")
		n.client.Name, n.server.Name = "eth7", "eth7"
		netlab.AddVethPair(t, n.client, n.server)
		assert.OK(t, c.from.WaitForSend(c.remote).Err())
		c.to.Expect("sent during the outage")
		assert.WaitUntil(t, "the log of the recovery", func() bool { return c.local.Log.HasLine("recovered its interface", "eth7") })
	})
}
