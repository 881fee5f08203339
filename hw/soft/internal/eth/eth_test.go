package eth_test

import (
	"errors"
	"net"
	"runtime"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fixture is a device with a UD QP on each of two hosts.
type fixture struct {
	a, b          netlab.Interface
	local, remote *porttest.Device
	from, to      *porttest.QP
	path          hw.Path
}

func newFixture(t *testing.T, name string) *fixture {
	fx := new(fixture)
	fx.a, fx.b = porttest.NewHosts(t)
	fx.local, fx.remote = porttest.Open(t, fx.a.Host, name), porttest.Open(t, fx.b.Host, name)
	fx.from, fx.to, fx.path = fx.local.NewUD(), fx.remote.NewUD(), porttest.PathTo(ibproto.LinkLocalGID(porttest.MACOf(fx.b)))
	return fx
}

var otherMAC = hw.MAC{2, 0, 0, 0, 0, 9}

func setMAC(t *testing.T, e netlab.Interface, d *porttest.Device, mac hw.MAC) {
	t.Helper()
	assert.OK(t, e.Netlink.LinkSetHardwareAddr(e.Link(e.Name), mac[:]))
	d.WaitForPort("the new MAC", func(p hw.PortInfo) bool { return p.MACs[0] == mac })
}

func TestInvalidNamesAreRejectedWithFix(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "eth")), hw.ErrNoDevice, "eth:IFACE")
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "eth:lo")), hw.ErrNoDevice, "use udp:lo")
	for _, vlan := range []string{"", "0", "4095", "65541", "five"} {
		assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "eth:eth0:"+vlan)), hw.ErrInvalid, "1 to 4094")
	}
}

func TestMissingCapabilityNamesTheFix(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	runtime.LockOSThread() // Capabilities belong to a thread.
	defer runtime.UnlockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var all [2]unix.CapUserData
	assert.OK(t, unix.Capget(&header, &all[0]))
	reduced := all
	reduced[0].Effective &^= 1 << unix.CAP_NET_RAW
	assert.OK(t, unix.Capset(&header, &reduced[0]))
	defer func() { assert.OK(t, unix.Capset(&header, &all[0])) }()
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "eth:eth0")), unix.EPERM, "setcap cap_net_raw+ep")
}

func TestGID0FollowsTheMAC(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	assert.Equal(t, "GID 0", fx.remote.PortInfo().GIDs[0], ibproto.LinkLocalGID(porttest.MACOf(fx.b)))
	v4 := slices.Index(fx.remote.PortInfo().GIDs, porttest.ParseGID("10.78.0.2"))
	setMAC(t, fx.b, fx.remote, otherMAC)
	info := fx.remote.PortInfo()
	assert.Equal(t, "GID 0 and that of the address", []hw.GID{info.GIDs[0], info.GIDs[v4]}, []hw.GID{ibproto.LinkLocalGID(otherMAC), porttest.ParseGID("10.78.0.2")})
	fx.from.Ping(porttest.PathTo(ibproto.LinkLocalGID(otherMAC)), fx.to)
	fx.to.Ping(porttest.PathTo(fx.from.Endpoint.GID), fx.from)
	assert.Equal(t, "source MAC", fx.local.DrainCaptured()[1].Ethernet.Src, otherMAC)
}

func TestExtraMACIsReceivedOn(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	extra, path := otherMAC, porttest.PathTo(ibproto.LinkLocalGID(otherMAC))
	for range 2 {
		assert.Equal(t, "index", assert.Must(fx.remote.Register(1, extra))(t), 1)
	}
	assert.Equal(t, "GID 0", fx.remote.PortInfo().GIDs[0], fx.path.DGID)
	assert.OK(t, fx.remote.Unregister(1, extra))
	m := fx.from.Ping(path, fx.to)

	reply := assert.Must(wire.ReplyPath(new(fx.remote.PortInfo()), &m.Completion, m.GRHArea))(t)
	assert.Equal(t, "source GID of the reply", fx.to.Ping(reply, fx.from).GRH.SGID, path.DGID)
	assert.Equal(t, "its source MAC", fx.local.DrainCaptured()[1].Ethernet.Src, porttest.MACOf(fx.b))

	assert.OK(t, fx.remote.Unregister(1, extra))
	assert.Equal(t, "the GID remains", slices.Contains(fx.remote.PortInfo().GIDs, path.DGID), false)
	fx.from.Send(fx.from.DestForPath(path, fx.to.Num()), "to nobody")
	fx.from.Ping(fx.path, fx.to)
}

func TestMACIsRejectedWhenGIDTableIsFull(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	var err error
	for i := byte(1); err == nil; i++ {
		_, err = fx.remote.Register(1, hw.GID{0xfd, 15: i})
	}
	assert.Error(t, assert.Err(fx.remote.Register(1, otherMAC)), hw.ErrLimit, "cannot add GID")
	assert.Equal(t, "MACs", fx.remote.PortInfo().MACs, []hw.MAC{porttest.MACOf(fx.b)})
	fx.from.Ping(fx.path, fx.to)
}

func TestIPGIDsAreResolvedByNeighborTable(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	for family := range fx.b.Addrs {
		addr := fx.b.Addr(family)
		path := porttest.PathTo(wire.GIDOf(addr))
		assert.Error(t, fx.local.CheckPath(path), hw.ErrUnreachable, "no such neighbour")
		fx.setNeighbor(t, addr.AsSlice(), porttest.MACOf(fx.b))
		assert.Equal(t, "DGID", fx.from.Ping(path, fx.to).GRH.DGID, path.DGID)
	}
	assert.Error(t, fx.local.CheckPath(porttest.PathTo(porttest.ParseGID("fe80::dead:beef:dead:beef"))), hw.ErrUnreachable, "not made from a MAC")
}

// setNeighbor adds a permanent neighbour entry on the local host.
func (fx *fixture) setNeighbor(t *testing.T, ip net.IP, mac hw.MAC) {
	t.Helper()
	neighbor := netlink.Neigh{LinkIndex: fx.a.Link("eth0").Attrs().Index, State: unix.NUD_PERMANENT, IP: ip, HardwareAddr: mac[:]}
	assert.OK(t, fx.a.Netlink.NeighSet(&neighbor))
}

func TestModifyResolvesAgain(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	addr := fx.b.Addr(netlab.IPv4)
	path := porttest.PathTo(wire.GIDOf(addr))
	fx.setNeighbor(t, addr.AsSlice(), otherMAC)
	dest := fx.from.DestForPath(path, fx.to.Num())
	fx.from.Send(dest, "to the wrong MAC")
	fx.setNeighbor(t, addr.AsSlice(), porttest.MACOf(fx.b))
	assert.OK(t, dest.AH.Modify(path))
	fx.from.Send(dest, "to the correct MAC")
	fx.to.Expect("to the correct MAC")
}

func TestMacvlanAndVLANInterfaces(t *testing.T) {
	for name, stack := range map[string]func(netlink.LinkAttrs) (upper netlink.Link, peer string){
		"macvlan": func(a netlink.LinkAttrs) (netlink.Link, string) { return &netlink.Macvlan{LinkAttrs: a}, "eth:eth0" },
		"VLAN": func(a netlink.LinkAttrs) (netlink.Link, string) {
			return &netlink.Vlan{LinkAttrs: a, VlanId: 5}, "eth:eth0:5"
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := porttest.NewHosts(t)
			attrs := netlink.NewLinkAttrs()
			attrs.Name, attrs.ParentIndex, attrs.Flags = "upper", a.Link("eth0").Attrs().Index, net.FlagUp
			upper, peer := stack(attrs)
			err := a.Netlink.LinkAdd(upper)
			if errors.Is(err, unix.EOPNOTSUPP) {
				t.Skipf("this kernel has no %s interfaces", name)
			}
			assert.OK(t, err)
			local := porttest.Open(t, a.Host, "eth:upper")
			local.WaitForPort("the link", func(p hw.PortInfo) bool { return p.State == hw.PortActive })
			from, to := local.NewUD(), porttest.Open(t, b.Host, peer).NewUD()
			from.Ping(porttest.PathTo(to.Endpoint.GID), to)
			to.Ping(porttest.PathTo(from.Endpoint.GID), from)
		})
	}
}
