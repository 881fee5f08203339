package network_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

// An rcConnection is a connected pair of RC QPs. Only the calls that wait poll its devices.
type rcConnection struct {
	local, remote *porttest.Device
	from, to      *porttest.QP
}

// connectRC opens a device on each host and connects them. adjust, unless nil, edits the
// attributes of the client's QP.
func (n *network) connectRC(dev deviceNamer, adjust func(*hw.QPAttr)) rcConnection {
	n.t.Helper()
	c := rcConnection{local: porttest.Open(n.t, n.client.Host, dev(n.client)), remote: porttest.Open(n.t, n.server.Host, dev(n.server))}
	return c.connectAnother(n.t, adjust)
}

// connectAnother connects new QPs on the devices of c, and sends one message.
func (c rcConnection) connectAnother(t *testing.T, adjust func(*hw.QPAttr)) rcConnection {
	t.Helper()
	c.from, c.to = c.local.NewQP(hw.RC, 1), c.remote.NewQP(hw.RC, 1)
	attr := c.from.AttrFor(c.to)
	if adjust != nil {
		adjust(&attr)
	}
	c.to.Start(c.to.AttrFor(c.from))
	c.from.Start(attr).Send(nil, "hello")
	assert.OK(t, c.from.WaitForSend(c.remote).Err())
	c.to.Expect("hello")
	return c
}

// pollPastLossDelay polls the devices for several times the delay with which peer loss is reported.
func pollPastLossDelay(devices ...*porttest.Device) {
	for end := time.Now().Add(200 * time.Millisecond); time.Now().Before(end); time.Sleep(time.Millisecond) {
		for _, d := range devices {
			d.NextEvent()
		}
	}
}

// waitForFailure sleeps on the device until q has failed, and returns the cause.
func waitForFailure(t *testing.T, d *porttest.Device, q *porttest.QP) error {
	t.Helper()
	for q.Err() == nil {
		if d.NextEvent().Kind == hw.EventNone && q.Err() == nil {
			assert.Receive(t, "a wake-up", d.Notify())
		}
	}
	return q.Err()
}

func TestClosedPortFailsEveryQPConnectedToIt(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family int) {
		n := newNetwork(t, 1500, "")
		dev := []deviceNamer{udp4, udp6}[family]
		busy := n.connectRC(dev, nil)
		idle := busy.connectAnother(t, nil)
		infinite := busy.connectAnother(t, func(attr *hw.QPAttr) { attr.Timeout = 0 })
		otherPort := porttest.Open(t, n.server.Host, fmt.Sprint("udp:", netip.AddrPortFrom(n.server.Addr(family), 0)))
		unrelated := rcConnection{local: busy.local, remote: otherPort}.connectAnother(t, nil)

		assert.OK(t, busy.remote.Close())
		start := time.Now()
		busy.from.Send(nil, "lost")
		infinite.from.Send(nil, "lost")
		assert.Error(t, waitForFailure(t, busy.local, busy.from), hw.ErrPeerLost, "UDP port 4791 is closed")
		t.Log("reported after", time.Since(start))
		assert.Equal(t, "status", busy.from.WaitForSend().Status, hw.RetryExceeded)
		assert.Error(t, idle.from.Err(), hw.ErrPeerLost, "UDP port 4791 is closed")
		assert.OK(t, infinite.from.Err())
		unrelated.from.Send(nil, "alive")
		assert.OK(t, unrelated.from.WaitForSend(otherPort).Err())
	})
}

// The datagrams stand for keep-alive probes. They exhaust the peer's ICMP rate limit.
func TestDatagramToClosedPortFailsIdleQP(t *testing.T) {
	for _, datagramCount := range []int{1, 50} {
		t.Run(fmt.Sprint(datagramCount, " datagrams"), func(t *testing.T) {
			c := newNetwork(t, 1500, "").connectRC(udp4, nil)
			ud := c.local.NewUD()
			dest := ud.DestFor(c.remote.NewUD())
			assert.OK(t, c.remote.Close())
			start := time.Now()
			assert.WaitUntil(t, "the QP to fail", func() bool {
				for range datagramCount {
					ud.Send(dest, "keep-alive")
				}
				pollPastLossDelay(c.local)
				return c.from.Err() != nil
			})
			t.Log("reported within", time.Since(start))
			assert.Error(t, c.from.Err(), hw.ErrPeerLost, "UDP port 4791 is closed")
		})
	}
}

func TestRestartedPeerFailsOnlyTheOldQP(t *testing.T) {
	for name, dev := range map[string]deviceNamer{"IPv4": udp4, "IPv6": udp6, "eth": eth, "VLAN": func(netlab.Interface) string { return "eth:eth0:5" }} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, 1500, "")
			old := n.connectRC(dev, nil)
			assert.OK(t, old.remote.Close())
			fresh := rcConnection{local: old.local, remote: porttest.Open(t, n.server.Host, dev(n.server))}.connectAnother(t, nil)

			start := time.Now()
			old.from.Send(nil, "lost")
			assert.Equal(t, "status", old.from.WaitForSend(fresh.remote).Status, hw.RetryExceeded)
			t.Log("reported after", time.Since(start))
			assert.Error(t, old.from.Err(), hw.ErrPeerLost, fmt.Sprintf("has no QP %#x", old.to.Endpoint.QPN))
			fresh.from.Send(nil, "alive")
			assert.OK(t, fresh.from.WaitForSend(fresh.remote).Err())
		})
	}
}

// A second eth port on the server's interface receives the packets for the first one's QPs.
func TestPausedPeerIsNotResetByAPortWithTheSameMAC(t *testing.T) {
	n := newNetwork(t, 1500, "")
	c := n.connectRC(eth, nil)
	sibling := porttest.Open(t, n.server.Host, eth(n.server))
	c.from.Send(nil, "delayed")
	pollPastLossDelay(c.local, sibling)
	assert.Equal(t, "the second port received packets", sibling.PortCounters().NoQP > 0, true)
	assert.OK(t, c.from.WaitForSend(c.remote).Err())
}

func TestHostUnreachableIsAnOutage(t *testing.T) {
	n := newNetwork(t, 1500, "")
	c := n.connectRC(udp4, nil)
	addIPRule(n.server, "input", roceV2+" reject with icmpx host-unreachable")
	c.from.Send(nil, "delayed")
	pollPastLossDelay(c.local, c.remote)
	n.server.Run("nft", "flush ruleset")
	assert.OK(t, c.from.WaitForSend(c.remote).Err())
}

// On loopback, each ICMP error is stored in the socket before the next packet is sent.
func TestICMPErrorDropsNoOtherPacket(t *testing.T) {
	hwtest.CheckLeaks(t)
	host := netlab.NewHost(t)
	local := porttest.Open(t, host, "udp:127.0.0.1")
	from, to := local.NewUD(), porttest.Open(t, host, "udp:127.0.0.2").NewUD()
	open, closed := from.DestFor(to), from.DestForPath(porttest.PathTo(porttest.ParseGID("127.0.0.3")), 7)
	for range 100 {
		from.Send(closed, "short", "a longer one", "the longest of the three")
		from.Send(open, "delivered")
		to.Expect("delivered")
	}
	assert.Equal(t, "failed sends", local.PortCounters().SendFailed, 0)

	// Once the error queue is drained, the device sleeps, and a packet wakes it.
	assert.WaitUntil(t, "the device to sleep", func() bool {
		local.NextEvent()
		select {
		case <-local.Notify():
			return false
		case <-time.After(10 * time.Millisecond):
			return true
		}
	})
	wake := local.Notify()
	to.Send(to.DestFor(from), "wake up")
	assert.Receive(t, "a wake-up", wake)
	from.Expect("wake up")
}
