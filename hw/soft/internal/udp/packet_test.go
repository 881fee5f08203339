package udp_test

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

// A fixture is a device with a UD QP on each of two hosts.
type fixture struct {
	a, b          netlab.Interface
	family        int
	local, remote *porttest.Device
	from, to      *porttest.QP
}

func newFixture(t *testing.T, family int) *fixture {
	fx := &fixture{family: family}
	fx.a, fx.b = porttest.NewHosts(t)
	fx.local = porttest.Open(t, fx.a.Host, "udp:["+fx.a.Addr(family).String()+"]:0")
	fx.remote = porttest.Open(t, fx.b.Host, "udp:"+fx.b.Addr(family).String())
	fx.from, fx.to = fx.local.NewUD(), fx.remote.NewUD()
	fx.from.Ping(fx.from.Endpoint.PathTo(fx.to.Endpoint), fx.to) // A burst could overflow the queue for the neighbour.
	fx.local.DrainCaptured()
	fx.remote.DrainCaptured()
	return fx
}

func forEachFamily(t *testing.T, test func(*testing.T, *fixture)) {
	for family, name := range []string{netlab.IPv4: "IPv4", netlab.IPv6: "IPv6"} {
		t.Run(name, func(t *testing.T) { test(t, newFixture(t, family)) })
	}
}

// sendPostList posts messages of the given sizes under one doorbell, and checks that they arrive.
func (fx *fixture) sendPostList(sizes ...int) {
	messages := make([]string, len(sizes))
	for i, size := range sizes {
		messages[i] = strings.Repeat(string(rune('a'+i%26)), size)
	}
	fx.from.Send(fx.from.DestFor(fx.to), messages...)
	fx.to.Expect(messages...)
}

// gsoBatchSizes returns the message sizes of one post that reaches every limit of a GSO batch,
// and the expected IPv4 IDs.
func gsoBatchSizes() (sizes []int, ids []uint16) {
	for _, batch := range []struct{ packets, size, last int }{
		{3, 100, 40},     // the last packet is shorter
		{2, 40, 40},      // the next packet is longer
		{62, 1024, 1024}, // fills a datagram
		{2, 1024, 8},
		{1, 8, 8}, // a single packet before a longer one
		{2, 12, 12},
	} {
		for id := range batch.packets {
			sizes, ids = append(sizes, batch.size), append(ids, uint16(id))
		}
		sizes[len(sizes)-1] = batch.last
	}
	return sizes, ids
}

func TestICRCsAreValidOnTheWire(t *testing.T) {
	forEachFamily(t, func(t *testing.T, fx *fixture) {
		// Otherwise veth delivers a GSO batch unsegmented.
		assert.OK(t, fx.a.Netlink.LinkSetGSOMaxSegs(fx.a.Link("eth0"), 1))
		tap := porttest.NewTap(t, fx.b)
		sizes, ids := gsoBatchSizes()
		fx.sendPostList(sizes...)
		sent, received := fx.local.DrainCaptured(), fx.remote.DrainCaptured()
		for i, id := range ids {
			if fx.family == netlab.IPv6 {
				id = 0
			}
			onWire := tap.ReadFrame()
			assert.Equal(t, "ICRC, ID and size", []any{onWire.ICRC, onWire.ID, len(onWire.Payload)}, []any{wire.CRCGood, id, sizes[i]})
			onWire.Ethernet.Dst, onWire.Ethernet.Src, onWire.UDP.Checksum = hw.MAC{}, hw.MAC{}, 0 // unknown to a socket
			assert.Equal(t, "captured by the sender", sent[i], onWire)
			assert.Equal(t, "captured by the receiver", received[i], onWire)
		}
	})
}

func TestLongPostListsArriveIntact(t *testing.T) {
	forEachFamily(t, func(t *testing.T, fx *fixture) {
		for _, size := range []func(i int) int{
			func(int) int { return 8 },       // exceeds maxSegments
			func(i int) int { return 4 * i }, // exceeds maxGSOBatches
		} {
			sizes := make([]int, 128)
			for i := range sizes {
				sizes[i] = size(i)
			}
			fx.sendPostList(sizes...)
		}
		assert.Equal(t, "counters", fx.remote.PortCounters(), hw.Counters{PacketsReceived: 1 + 2*128})
	})
}

// findSocket returns the process's IPv4 socket with a port.
func findSocket(t *testing.T, port hw.LID) int {
	for _, entry := range assert.Must(os.ReadDir("/proc/self/fd"))(t) {
		fd := assert.Must(strconv.Atoi(entry.Name()))(t)
		name, _ := unix.Getsockname(fd) // Most are not sockets.
		if in, ok := name.(*unix.SockaddrInet4); ok && in.Port == int(port) {
			return fd
		}
	}
	t.Fatalf("no socket has port %d", port)
	return -1
}

func TestFallsBackToSinglePackets(t *testing.T) {
	fx := newFixture(t, netlab.IPv4)
	fd, tap := findSocket(t, fx.local.PortInfo().LID), porttest.NewTap(t, fx.b)
	sizes, _ := gsoBatchSizes()
	// The kernel does not segment without checksums. The second iteration checks that the
	// port leaves offload disabled.
	for _, noChecksum := range []int{1, 0} {
		assert.OK(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, noChecksum))
		fx.sendPostList(sizes...)
		sent := fx.local.DrainCaptured()
		assert.Equal(t, "frames captured", len(sent), len(sizes))
		for _, captured := range sent {
			f := tap.ReadFrame()
			assert.Equal(t, "ICRCs and ID", []any{f.ICRC, captured.ICRC, f.ID}, []any{wire.CRCGood, wire.CRCGood, uint16(0)})
		}
	}
	assert.Equal(t, "failed sends", fx.local.PortCounters().SendFailed, 0)
	assert.Equal(t, "logged", fx.local.Log.HasLine("no UDP segmentation offload"), true)
}

func TestUnroutableBatchKeepsOffloadEnabled(t *testing.T) {
	fx := newFixture(t, netlab.IPv4)
	d := porttest.Open(t, fx.a.Host, "udp")
	q := d.NewUD()
	q.Send(q.DestFor(fx.to), "from", "loop", "back") // EINVAL, as for a batch that cannot be segmented
	assert.Equal(t, "failed sends", d.PortCounters().SendFailed, 3)
	assert.Equal(t, "logged the fix", d.Log.HasLine("packets not sent", "loopback reaches only this host"), true)
	q.Send(q.DestFor(q), "one", "two")
	assert.Equal(t, "ID of the second packet", d.DrainCaptured()[1].ID, 1)
}

// newForeignFrame returns a frame to fx.to as another stack sends it: with any ID, and
// with no UDP checksum.
func (fx *fixture) newForeignFrame(t *testing.T, port, id uint16, payload string) []byte {
	f := fx.to.NewDatagram(payload)
	f.Envelope = wire.Envelope{
		Framing: wire.RoCEv2, Global: true, ID: id, UDP: wire.UDP{SrcPort: port, DstPort: wire.UDPPort},
		Ethernet: wire.Ethernet{Dst: porttest.MACOf(fx.b), Src: porttest.MACOf(fx.a)},
		GRH:      wire.GRH{HopLimit: 9, SGID: fx.from.Endpoint.GID, DGID: fx.to.Endpoint.GID},
	}
	return porttest.EncodeFrame(t, f)
}

func TestAcceptsAnotherStack(t *testing.T) {
	forEachFamily(t, func(t *testing.T, fx *fixture) {
		tap := porttest.NewTap(t, fx.a)
		for _, id := range []uint16{0x1234, 0x1235, 0xffff, 0, 7} {
			tap.Write(fx.newForeignFrame(t, 0xc123, id, "hello"))
			m := fx.to.Expect("hello")
			assert.Equal(t, "SLID and hop limit", []any{m.SLID, m.GRH.HopLimit}, []any{hw.LID(0), uint8(9)})
			assert.Equal(t, "ICRC as captured", fx.remote.DrainCaptured()[0].ICRC, wire.CRCGood)
		}
	})
}

func TestManySourcesShareTheCache(t *testing.T) {
	fx := newFixture(t, netlab.IPv4)
	tap := porttest.NewTap(t, fx.a)
	for i := range uint16(2000) {
		tap.Write(fx.newForeignFrame(t, 0xc000+i%1000, i, "hello"))
		fx.to.Expect("hello")
	}
}

func TestForeignIPv4IDFromDpengPortIsDropped(t *testing.T) {
	fx := newFixture(t, netlab.IPv4)
	porttest.NewTap(t, fx.a).Write(fx.newForeignFrame(t, 5000, 64, "weak"), fx.newForeignFrame(t, 5000, 63, "strong"))
	fx.to.Expect("strong")
	assert.Equal(t, "bad ICRCs", fx.remote.PortCounters().BadICRC, 1)
}

func TestBadPacketsAreCounted(t *testing.T) {
	forEachFamily(t, func(t *testing.T, fx *fixture) {
		var conn *net.UDPConn
		fx.a.Do(func() {
			conn = assert.Must(net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(fx.b.Addr(fx.family), wire.UDPPort))))(t)
		})
		defer func() { assert.OK(t, conn.Close()) }()
		sizes := []int{0, 1, wire.MinPacketSize - 1, wire.MaxPacketSize + 1, 60_000}
		for _, size := range sizes {
			assert.Must(conn.Write(make([]byte, size)))(t)
		}
		corrupt := fx.newForeignFrame(t, 0xc000, 1, "corrupt")
		corrupt[len(corrupt)-8] ^= 1
		porttest.NewTap(t, fx.a).Write(corrupt, fx.newForeignFrame(t, 0xc000, 2, "valid"))
		fx.to.Expect("valid")
		assert.Equal(t, "counters", fx.remote.PortCounters(), hw.Counters{PacketsReceived: 2, BadICRC: 1, Malformed: uint64(len(sizes))})
		assert.Equal(t, "ICRC as captured", fx.remote.DrainCaptured()[0].ICRC, wire.CRCBad)
	})
}

// Older kernels reject segmentation on such an interface with EIO. Newer ones segment in
// software.
func TestWorksWithoutTransmitChecksums(t *testing.T) {
	forEachFamily(t, func(t *testing.T, fx *fixture) {
		fx.a.Run("ethtool", "-K", "eth0", "tx", "off")
		tap := porttest.NewTap(t, fx.b)
		sizes, _ := gsoBatchSizes()
		fx.sendPostList(sizes...)
		for range sizes {
			assert.Equal(t, "ICRC", tap.ReadFrame().ICRC, wire.CRCGood)
		}
		assert.Equal(t, "failed sends", fx.local.PortCounters().SendFailed, 0)
	})
}
