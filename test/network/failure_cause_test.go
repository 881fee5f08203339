package network_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// addIPRule adds an nftables rule at a hook of the IP layer.
func addIPRule(e netlab.Interface, hook, rule string) {
	e.Run("nft", fmt.Sprintf("table inet ip_layer { chain c { type filter hook %s priority 0; %s; }; }", hook, rule))
}

func TestRetryExceededNamesTheLastError(t *testing.T) {
	for name, c := range map[string]struct {
		device  deviceNamer
		disrupt func(*network)
		errno   error
		cause   string
	}{
		"silent peer":    {udp4, func(*network) {}, hw.ErrTimeout, "(Timeout 100ms, Retries 2)"},
		"local firewall": {udp4, func(n *network) { addIPRule(n.client, "output", roceV2+" drop") }, unix.EPERM, "this host's firewall"},
		"remote firewall": {
			udp6, func(n *network) { addIPRule(n.server, "input", roceV2+" reject with icmpx admin-prohibited") }, unix.EACCES, "a firewall at fd78::2",
		},
		"host unreachable": {
			udp4, func(n *network) { addIPRule(n.server, "input", roceV2+" reject with icmpx host-unreachable") }, unix.EHOSTUNREACH, "10.78.0.2 is unreachable",
		},
		"no route":      {udp4, func(n *network) { n.client.Run("ip", "route", "flush", "dev", "eth0") }, unix.ENETUNREACH, "no route from 10.78.0.1 to 10.78.0.2"},
		"no address":    {udp4, func(n *network) { n.client.Run("ip", "address", "flush", "dev", "eth0") }, unix.EADDRNOTAVAIL, "no longer has the address 10.78.0.1"},
		"link down":     {udp4, func(n *network) { n.client.Run("ip", "link", "set", "eth0", "down") }, unix.ENETDOWN, "link is down"},
		"eth link down": {eth, func(n *network) { n.client.Run("ip", "link", "set", "eth0", "down") }, unix.ENETDOWN, "link is down"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, 1500, "")
			rc := n.connectRC(c.device, func(attr *hw.QPAttr) { attr.Timeout, attr.Retries = 100*time.Millisecond, 2 })
			c.disrupt(n)
			rc.from.Send(nil, "lost")
			assert.Equal(t, "status", rc.from.WaitForSend().Status, hw.RetryExceeded)
			t.Log(rc.from.Err())
			assert.Error(t, rc.from.Err(), hw.ErrTimeout, "no acknowledgement of PSN")
			assert.Error(t, rc.from.Err(), c.errno, c.cause)
		})
	}
}

// setLongTimeout makes the retry budget exceed [assert.Timeout].
func setLongTimeout(attr *hw.QPAttr) { attr.Timeout = time.Minute }

func TestOversizedPacketFailsBeforeTheTimeout(t *testing.T) {
	for name, dev := range map[string]deviceNamer{"IPv4": udp4, "IPv6": udp6, "eth": eth} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, 9000, "")
			send := n.connectRC(dev, setLongTimeout)
			read := send.connectAnother(t, setLongTimeout)
			short := send.connectAnother(t, setLongTimeout)
			for _, e := range n.ends() {
				assert.OK(t, e.Netlink.LinkSetMTU(e.Link(e.Name), 1500))
			}

			start := time.Now()
			send.from.Send(nil, strings.Repeat("x", 4096), strings.Repeat("y", 4096))
			assert.Equal(t, "status", send.from.WaitForSend(send.remote).Status, hw.RetryExceeded)
			t.Log(time.Since(start), send.from.Err())
			assert.Error(t, send.from.Err(), unix.EMSGSIZE, "MTU of 1500")
			assert.Error(t, send.from.Err(), unix.EMSGSIZE, "the QP's MTU of 4096 requires a link MTU of 4192")

			read.from.PostRead(read.to, 5*4096)
			assert.Equal(t, "status", read.from.WaitForSend(read.remote).Status, hw.RemoteOperationError)
			assert.Error(t, read.from.Err(), unix.EMSGSIZE, "path back from the peer")
			assert.Error(t, read.to.Err(), unix.EMSGSIZE, "MTU of 1500")

			short.from.Send(nil, "fits")
			assert.OK(t, short.from.WaitForSend(short.remote).Err())
		})
	}
}

func TestRouterReportsOversizedPacket(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family int) {
		n := newNetwork(t, 9000, softwareSegmentation)
		router := n.server
		egress := netlab.Interface{Host: router.Host, Name: "eth1", MTU: 1500, Addrs: []string{"10.79.0.1/24", "fd79::1/64"}}
		n.server = netlab.Interface{Host: netlab.NewHost(t), Name: "eth0", MTU: 9000, Addrs: []string{"10.79.0.2/24", "fd79::2/64"}}
		netlab.AddVethPair(t, egress, n.server)
		router.Do(func() {
			assert.OK(t, os.WriteFile([]string{"/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding"}[family], []byte("1"), 0))
		})
		n.client.Run("ip", "route", "add", "default", "via", router.Addr(family).String())
		n.server.Run("ip", "route", "add", "default", "via", egress.Addr(family).String())

		c := n.connectRC([]deviceNamer{udp4, udp6}[family], setLongTimeout)
		c.from.Send(nil, strings.Repeat("x", 4096))
		assert.Equal(t, "status", c.from.WaitForSend(c.remote).Status, hw.RetryExceeded)
		assert.Error(t, c.from.Err(), unix.EMSGSIZE, fmt.Sprint(router.Addr(family), " reports that the packet exceeds its next hop's MTU of 1500"))

		// No cached path MTU outlasts the repair.
		assert.OK(t, router.Netlink.LinkSetMTU(router.Link("eth1"), 9000))
		c = c.connectAnother(t, nil)
		c.from.Send(nil, strings.Repeat("x", 4096))
		assert.OK(t, c.from.WaitForSend(c.remote).Err())
	})
}
