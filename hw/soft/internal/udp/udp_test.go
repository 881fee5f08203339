package udp_test

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var gid = porttest.ParseGID

func TestNames(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	a.AddAddr("eth0", "fe80::1/64")
	const anyPort = 0
	for name, expected := range map[string]struct {
		addr string
		port hw.LID
	}{
		"udp":                     {"127.0.0.1", wire.UDPPort},
		"udp::0":                  {"127.0.0.1", anyPort},
		"udp:127.9.9.9":           {"127.9.9.9", wire.UDPPort},
		"udp:10.78.0.1:49151":     {"10.78.0.1", 49151},
		"udp:::ffff:10.78.0.1":    {"10.78.0.1", wire.UDPPort},
		"udp:::1":                 {"::1", wire.UDPPort},
		"udp:fd78::1":             {"fd78::1", wire.UDPPort},
		"udp:[fd78::1]":           {"fd78::1", wire.UDPPort},
		"udp:[fd78::1]:0":         {"fd78::1", anyPort},
		"udp:fe80::1":             {"fe80::1", wire.UDPPort},
		"udp:fe80::1%eth0":        {"fe80::1", wire.UDPPort},
		"udp:[::1%1]:5000":        {"::1", 5000},
		"udp:[fe80::1%eth0]:5000": {"fe80::1", 5000},
		"udp:eth0":                {"10.78.0.1", wire.UDPPort},
		"udp:eth0:0":              {"10.78.0.1", anyPort},
		"udp:lo:5000":             {"127.0.0.1", 5000},
	} {
		t.Run(name, func(t *testing.T) {
			d := porttest.Open(t, a.Host, name)
			info, q := d.PortInfo(), d.NewUD()
			if expected.port == anyPort && info.LID > 0 && info.LID < 0xc000 {
				expected.port = info.LID
			}
			assert.Equal(t, "GID and LID", []any{info.GIDs[0], info.LID}, []any{gid(expected.addr), expected.port})
			assert.Equal(t, "SLID", q.Ping(q.Endpoint.PathTo(q.Endpoint), q).SLID, info.LID)
		})
	}
}

func TestInvalidNamesAreRejectedWithFix(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	porttest.Open(t, a.Host, "udp:fd78::1")
	for name, expected := range map[string]struct {
		err error
		fix string
	}{
		"udp:10.78.0.1:49152": {hw.ErrInvalid, "1 to 49151"},
		"udp:10.78.0.1:":      {hw.ErrInvalid, "1 to 49151"},
		"udp:eth0:http":       {hw.ErrInvalid, "1 to 49151"},
		"udp:fd78:::1:1":      {hw.ErrInvalid, "udp:[ADDR]:PORT"},
		"udp:0.0.0.0":         {hw.ErrInvalid, "one address of this host"},
		"udp:239.1.1.1":       {hw.ErrInvalid, "one address of this host"},
		"udp:10.78.0.2":       {hw.ErrNoDevice, "name a local address"},
		"udp:fd78::1%lo":      {hw.ErrNoDevice, "name a local address"},
		"udp:fd78::1":         {unix.EADDRINUSE, "another address, or any free port with udp:[fd78::1]:0"},
		"udp:eth0":            {unix.EADDRINUSE, "another address"},
	} {
		assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, name)), expected.err, expected.fix)
	}
	assert.OK(t, a.Netlink.LinkSetDown(a.Link("lo")))
	assert.OK(t, a.Netlink.AddrDel(a.Link("lo"), assert.Must(netlink.ParseAddr("127.0.0.1/8"))(t)))
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "udp")), hw.ErrNoDevice, "ip link set lo up")
}

func TestDefaultNameUsesFirstFreeAddress(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	porttest.Open(t, a.Host, "udp:127.0.0.2")
	first, second := porttest.Open(t, a.Host, "udp"), porttest.Open(t, a.Host, "udp")
	assert.Equal(t, "GIDs", slices.Concat(first.PortInfo().GIDs, second.PortInfo().GIDs), []hw.GID{gid("127.0.0.1"), gid("127.0.0.3")})
	first.NewUD().Ping(porttest.PathTo(gid("127.0.0.3")), second.NewUD())
}

func TestDefaultNameExplainsWildcardBindConflict(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	a.Do(func() {
		wildcard := assert.Must(net.ListenUDP("udp4", &net.UDPAddr{Port: wire.UDPPort}))(t)
		t.Cleanup(func() { assert.OK(t, wildcard.Close()) })
	})
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "udp")), unix.EADDRINUSE, "such as Soft-RoCE: use any free port with udp::0")
	porttest.Open(t, a.Host, "udp::0")
}

func TestDLIDChoosesTheUDPPort(t *testing.T) {
	a, b := porttest.NewHosts(t)
	local := porttest.Open(t, a.Host, "udp:10.78.0.1:0")
	from, standard, other := local.NewUD(), porttest.Open(t, b.Host, "udp:eth0").NewUD(), porttest.Open(t, b.Host, "udp:eth0:5000").NewUD()
	path := porttest.PathTo(gid("10.78.0.2"))
	for dlid, to := range map[hw.LID]*porttest.QP{0: standard, 0xffff: standard, wire.UDPPort: standard, 5000: other} {
		path.DLID = dlid
		from.Ping(path, to)
	}
	path.DLID = 0xc000
	assert.Error(t, local.CheckPath(path), hw.ErrInvalid, "the LID that the peer's port reports")
}

// The new sockets are created after the opening thread has left the namespace.
func TestEachAddressOfAnInterfaceIsAGID(t *testing.T) {
	a, b := porttest.NewHosts(t)
	local, remote := porttest.Open(t, a.Host, "udp:eth0"), porttest.Open(t, b.Host, "udp:eth0")
	from, to := local.NewUD(), remote.NewUD()
	for _, ends := range [][2]string{{"10.79.0.1/24", "10.79.0.2/24"}, {"fd79::1/64", "fd79::2/64"}, {"fe80::1/64", "fe80::2/64"}} {
		src, dst := addGID(a, local, ends[0]), addGID(b, remote, ends[1])
		path := porttest.PathTo(dst)
		path.GIDIndex = uint8(slices.Index(local.PortInfo().GIDs, src))
		m := from.Ping(path, to)
		assert.Equal(t, "source and destination", [2]hw.GID{m.GRH.SGID, m.GRH.DGID}, [2]hw.GID{src, dst})
		reply := assert.Must(wire.ReplyPath(new(remote.PortInfo()), &m.Completion, m.GRHArea))(t)
		assert.Equal(t, "source of the reply", to.Ping(reply, from).GRH.SGID, dst)
	}
	assert.Error(t, local.CheckPath(porttest.PathTo(gid("fd78::2"))), hw.ErrInvalid, "choose another GID index")
}

func addGID(e netlab.Interface, d *porttest.Device, prefix string) hw.GID {
	e.AddAddr(e.Name, prefix)
	added := wire.GIDOf(netip.MustParsePrefix(prefix).Addr())
	d.WaitForPort("the GID of "+prefix, func(p hw.PortInfo) bool { return slices.Contains(p.GIDs, added) })
	return added
}

func TestConnectionSurvivesAddressRemoval(t *testing.T) {
	a, b := porttest.NewHosts(t)
	local := porttest.Open(t, a.Host, "udp:10.78.0.1")
	from, to := local.NewQP(hw.UC, 1), porttest.Open(t, b.Host, "udp:10.78.0.2").NewQP(hw.UC, 1)
	from.Start(from.AttrFor(to))
	to.Start(to.AttrFor(from))

	assert.OK(t, a.Netlink.AddrDel(a.Link("eth0"), assert.Must(netlink.ParseAddr(a.Addrs[netlab.IPv4]))(t)))
	local.WaitForPort("the GID to go", func(p hw.PortInfo) bool { return p.GIDs[0] == hw.GID{} })
	assert.Error(t, local.CheckPath(from.AttrFor(to).Path), hw.ErrInvalid, "GID index 0 is empty")
	from.Send(nil, "lost")
	assert.Equal(t, "logged the fix", local.Log.HasLine("packets not sent", "add the address to the interface again"), true)

	addGID(a, local, a.Addrs[netlab.IPv4])
	from.Send(nil, "back")
	to.Expect("back")
}

func TestRegisteredGIDGetsASocket(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	d, extra := porttest.Open(t, a.Host, "udp"), gid("127.0.0.9")
	assert.Equal(t, "index", assert.Must(d.Register(1, extra))(t), 1)
	porttest.Open(t, a.Host, "udp").NewUD().Ping(porttest.PathTo(extra), d.NewUD())
	assert.OK(t, d.Unregister(1, extra))
	porttest.Open(t, a.Host, "udp:127.0.0.9")

	assert.Error(t, assert.Err(d.Register(1, extra)), unix.EADDRINUSE, "another address")
	assert.Error(t, assert.Err(d.Register(1, gid("10.78.0.2"))), unix.EADDRNOTAVAIL, "an address of this host")
	assert.Error(t, assert.Err(d.Register(1, hw.VLAN(5))), hw.ErrInvalid, "open it on a VLAN")
	assert.Error(t, assert.Err(d.Register(1, hw.MAC{2})), hw.ErrInvalid, "use eth")
}

func TestMulticastIsRestrictedToItsInterface(t *testing.T) {
	a, b := porttest.NewHosts(t)
	netlab.AddVethPair(t,
		netlab.Interface{Host: a.Host, Name: "eth1", MTU: 1500, Addrs: []string{"10.79.0.1/24", "fd79::1/64"}},
		netlab.Interface{Host: b.Host, Name: "eth1", MTU: 1500, Addrs: []string{"10.79.0.2/24", "fd79::2/64"}})
	for group, networks := range map[string][]string{"239.1.2.3": {"10.78.0.", "10.79.0."}, "ff15::1": {"fd78::", "fd79::"}} {
		var senders, members []*porttest.QP
		for _, network := range networks {
			senders = append(senders, porttest.Open(t, a.Host, "udp:"+network+"1").NewUD())
			members = append(members, porttest.Open(t, b.Host, "udp:"+network+"2").NewUD())
			assert.OK(t, members[len(members)-1].Join(gid(group)))
		}
		for range 2 {
			for i, q := range senders {
				q.Send(q.DestForPath(porttest.PathTo(gid(group)), hw.MulticastQPN), networks[i])
			}
		}
		for i, q := range members {
			q.Expect(networks[i], networks[i])
		}
	}
	assert.Error(t, porttest.Open(t, a.Host, "udp:::1").CheckPath(porttest.PathTo(gid("ff15::1"))), hw.ErrUnreachable, "use IPv4")
}
