package network_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/dpeng/dpeng/bench/ping"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func openEngine(t *testing.T, host netlab.Interface, device string) (e *engine.Engine) {
	t.Helper()
	host.Do(func() { e = enginetest.Open(t, engine.Config{Device: device}) })
	return e
}

// startPingServer starts a ping server, and returns a function that pings it at an
// address from the client's host.
func (n *network) startPingServer(link string) func(netip.Addr) (ping.Result, error) {
	t := n.t
	client, server := openEngine(t, n.client, link+":eth0"), openEngine(t, n.server, link+":eth0")
	listener, served := assert.Must(server.Listen(":7471"))(t), make(chan error, 1)
	go func() { served <- ping.Serve(t.Context(), server, listener, ping.ServerOptions{}) }()
	t.Cleanup(func() { assert.OK(t, assert.Receive(t, "Serve to return", served)) })
	return func(to netip.Addr) (r ping.Result, err error) {
		n.client.Do(func() {
			r, err = ping.Run(t.Context(), client, netip.AddrPortFrom(to, 7471).String(), ping.Options{Count: 1, Size: 3000, Timeout: assert.Timeout}, nil)
		})
		return r, err
	}
}

func (n *network) serverMACGID() netip.Addr {
	return wire.AddrOf(ibproto.LinkLocalGID(hw.MAC(n.server.Link("eth0").Attrs().HardwareAddr)))
}

func TestConnectUnderLoss(t *testing.T) {
	for link, match := range map[string]string{"udp": roceV2, "eth": roceV1} {
		t.Run(link, func(t *testing.T) {
			n := newNetwork(t, 1500, softwareSegmentation)
			n.dropRandomly(match, 10)
			targets := []netip.Addr{n.server.Addr(netlab.IPv4), n.server.Addr(netlab.IPv6)}
			if link == "eth" {
				targets = []netip.Addr{n.serverMACGID()}
			}
			pingAt := n.startPingServer(link)
			for i := range 30 {
				assert.Must(pingAt(targets[i%len(targets)]))(t)
			}
		})
	}
}

func TestEthConnectsByIPAddress(t *testing.T) {
	n := newNetwork(t, 1500, "")
	pingAt := n.startPingServer("eth")
	for _, family := range []int{netlab.IPv4, netlab.IPv6} {
		assert.Equal(t, "source", assert.Must(pingAt(n.server.Addr(family)))(t).Local.Addr(), n.client.Addr(family))
	}
}

func TestSmallerMTUIsNegotiated(t *testing.T) {
	for i := range 2 {
		t.Run(fmt.Sprint("at host ", i), func(t *testing.T) {
			n := newNetwork(t, 9000, softwareSegmentation)
			small := n.ends()[i]
			assert.OK(t, small.Netlink.LinkSetMTU(small.Link("eth0"), 1500))
			assert.Equal(t, "MTU", assert.Must(n.startPingServer("udp")(n.server.Addr(netlab.IPv4)))(t).MTU, 1024)
		})
	}
}

func TestSourceAddressFollowsRoute(t *testing.T) {
	n := newNetwork(t, 1500, "")
	n.client.AddAddr("eth0", "10.79.0.1/24")
	n.server.AddAddr("eth0", "10.79.0.2/24")
	n.server.AddAddr("eth0", "10.78.1.2/24")
	// The nearest address would be 10.78.0.1.
	subnet := assert.Must(netlink.ParseIPNet("10.78.1.0/24"))(t)
	assert.OK(t, n.client.Netlink.RouteAdd(&netlink.Route{LinkIndex: n.client.Link("eth0").Attrs().Index, Dst: subnet, Src: []byte{10, 79, 0, 1}}))
	pingAt := n.startPingServer("udp")
	for to, from := range map[string]string{"10.78.0.2": "10.78.0.1", "10.79.0.2": "10.79.0.1", "10.78.1.2": "10.79.0.1", "fd78::2": "fd78::1"} {
		assert.Equal(t, "the source for "+to, assert.Must(pingAt(netip.MustParseAddr(to)))(t).Local.Addr().String(), from)
	}
}

func TestDialReportsWhyPeerIsUnreachable(t *testing.T) {
	n := newNetwork(t, 1500, "")
	for _, c := range []struct {
		device, address string
		expected        error
		cause           string
	}{
		{"udp:eth0", "10.99.0.1:1", hw.ErrUnreachable, "no route from 10.78.0.1"},
		{"udp:10.78.0.1:0", "[fd78::2]:1", hw.ErrUnreachable, "family"},
		{"udp", "10.78.0.2:1", hw.ErrUnreachable, "udp:IFACE"},
		{enginetest.NewShmDeviceName(), "10.78.0.2:1", hw.ErrUnreachable, "udp:IFACE"},
		{"udp:eth0:0", "224.0.0.1:1", hw.ErrInvalid, "multicast"},
		{"udp:eth0:0", "10.78.0.2:1", hw.ErrTimeout, "does not answer"},
	} {
		e := openEngine(t, n.client, c.device)
		n.client.Do(func() {
			assert.Error(t, assert.Err(e.DialWith(t.Context(), c.address, engine.ConnConfig{Timeout: 200 * time.Millisecond})), c.expected, c.cause)
		})
	}
}

func TestKeepAliveDetectsLinkDown(t *testing.T) {
	n := newNetwork(t, 1500, "")
	ctx := assert.Context(t)
	cfg := engine.ConnConfig{KeepAlive: time.Second}
	client, server := openEngine(t, n.client, "udp:eth0"), openEngine(t, n.server, "udp:eth0")
	listener, accepted := assert.Must(server.Listen(":7471"))(t), make(chan *engine.Conn, 1)
	go func() {
		c, _ := listener.AcceptWith(ctx, cfg) // Dial tells if it fails.
		accepted <- c
	}()
	var active *engine.Conn
	n.client.Do(func() { active = assert.Must(client.DialWith(ctx, "10.78.0.2:7471", cfg))(t) })
	passive := <-accepted
	assert.OK(t, passive.Confirmed(ctx))

	assert.OK(t, n.server.Netlink.LinkSetDown(n.server.Link("eth0")))
	for _, c := range []*engine.Conn{active, passive} {
		assert.Receive(t, "the connection to end", c.Done())
		assert.Error(t, c.Err(), hw.ErrTimeout, "within 1s")
	}
}
