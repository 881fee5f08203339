package roce_test

import (
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// A fixture is two hosts, each with a device of the same name.
type fixture struct {
	name          string
	a, b          netlab.Interface
	local, remote *porttest.Device
	path          hw.Path // from local to remote
}

func forEachMedium(t *testing.T, test func(*testing.T, *fixture)) {
	for _, kind := range []string{"udp", "eth"} {
		t.Run(kind, func(t *testing.T) {
			fx := &fixture{name: kind + ":eth0"}
			fx.a, fx.b = porttest.NewHosts(t)
			fx.local, fx.remote = porttest.Open(t, fx.a.Host, fx.name), porttest.Open(t, fx.b.Host, fx.name)
			fx.path = porttest.PathTo(fx.remote.PortInfo().GIDs[0])
			test(t, fx)
		})
	}
}

func setMTU(t *testing.T, e netlab.Interface, mtu int) {
	t.Helper()
	assert.OK(t, e.Netlink.LinkSetMTU(e.Link(e.Name), mtu))
}

func TestStateFollowsTheCarrier(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		assert.Equal(t, "the number of the active state", fx.local.PortInfo().State, 4)
		assert.OK(t, fx.b.Netlink.LinkSetDown(fx.b.Link("eth0")))
		for _, d := range []*porttest.Device{fx.local, fx.remote} {
			d.WaitForEvent(hw.EventPortDown)
			assert.Equal(t, "state", d.PortInfo().State, hw.PortDown)
			assert.Error(t, d.CheckPath(fx.path), hw.ErrUnreachable, "ip link set eth0 up")
		}
		assert.OK(t, fx.b.Netlink.LinkSetUp(fx.b.Link("eth0")))
		fx.local.WaitForEvent(hw.EventPortActive)
		fx.remote.WaitForEvent(hw.EventPortActive)
		fx.local.NewUD().Ping(fx.path, fx.remote.NewUD())
	})
}

func TestDeletedInterfaceLeavesThePortDown(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		from, to := fx.local.NewUD(), fx.remote.NewUD()
		dest := from.DestFor(to)
		assert.OK(t, fx.a.Netlink.LinkDel(fx.a.Link("eth0")))
		fx.local.WaitForEvent(hw.EventPortDown)
		fx.local.WaitForPort("the address to be removed", func(p hw.PortInfo) bool { return !slices.Contains(p.GIDs, porttest.ParseGID("10.78.0.1")) })
		from.Send(dest, "lost")
		assert.Equal(t, "failed sends", fx.local.PortCounters().SendFailed, 1)
	})
}

func TestActiveMTUComesFromTheInterface(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		assert.Equal(t, "MTU at 1500", fx.local.PortInfo().MTU, 1024)
		for _, step := range [][2]int{{4192, 4096}, {4191, 2048}, {2143, 1024}, {352, 256}} {
			setMTU(t, fx.a, step[0])
			fx.local.WaitForEvent(hw.EventPortChanged)
			fx.local.WaitForPort("the MTU", func(p hw.PortInfo) bool { return p.MTU == hw.MTU(step[1]) && p.State == hw.PortActive })
		}
		setMTU(t, fx.a, 351)
		fx.local.WaitForEvent(hw.EventPortDown)
		const fix = "RoCE needs 352: run `ip link set eth0 mtu 1500`"
		assert.Error(t, fx.local.CheckPath(fx.path), hw.ErrUnreachable, fix)
		assert.OK(t, fx.local.Close())
		assert.Error(t, assert.Err(porttest.TryOpen(t, fx.a.Host, fx.name)), hw.ErrUnreachable, fix)
	})
}

func TestSendBeyondTheMTUNamesTheFix(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		from, to := fx.local.NewUD(), fx.remote.NewUD()
		setMTU(t, fx.a, 1000)
		fx.local.WaitForPort("the MTU", func(p hw.PortInfo) bool { return p.MTU == 512 })
		long := string(make([]byte, 1024))
		from.Send(from.DestFor(to), "before", long, long, long)
		to.Expect("before")
		assert.Equal(t, "failed sends", fx.local.PortCounters().SendFailed, 3)
		assert.Equal(t, "logged the fix", fx.local.Log.HasLine("packets not sent", "lower the QP's MTU"), true)
	})
}

func TestBadPathsNameTheFix(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		assert.Error(t, fx.local.CheckPath(hw.Path{DLID: 1}), hw.ErrInvalid, "set Global")
		assert.Error(t, fx.local.CheckPath(hw.Path{Global: true}), hw.ErrInvalid, "no DGID")
	})
}

func TestUnknownInterfaceIsNoDevice(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	for _, name := range []string{"udp:eth9", "eth:eth9", "udp:eth9:0", "udp:a-name-too-long-for-any-interface", "udp:10.78.0.256"} {
		assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, name)), hw.ErrNoDevice, "`ip link`")
	}
}

func TestGIDIndexesAreStableAcrossAddressChanges(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		indexOf := func(addr string) int { return slices.Index(fx.local.PortInfo().GIDs, porttest.ParseGID(addr)) }
		remove := func(prefix string) {
			assert.OK(t, fx.a.Netlink.AddrDel(fx.a.Link("eth0"), assert.Must(netlink.ParseAddr(prefix))(t)))
		}
		v4, v6 := indexOf("10.78.0.1"), indexOf("fd78::1")
		assert.Equal(t, "IPv4 comes before IPv6", v4 >= 0 && v4+1 == v6, true)

		remove("10.78.0.1/24")
		fx.local.WaitForPort("the GID to be removed", func(p hw.PortInfo) bool { return p.GIDs[v4] != porttest.ParseGID("10.78.0.1") })
		fx.local.WaitForEvent(hw.EventPortChanged)
		fx.a.AddAddr("eth0", "10.79.0.1/24")
		assert.WaitUntil(t, "the new GID", func() bool { return indexOf("10.79.0.1") >= 0 })
		assert.Equal(t, "index of the remaining address", indexOf("fd78::1"), v6)
	})
}

func TestPacketWakesSleepingDevice(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		from, to := fx.local.NewUD(), fx.remote.NewUD()
		for _, sender := range []*porttest.QP{from, fx.remote.NewUD()} {
			dest := sender.DestFor(to)
			for range 50 {
				wake := fx.remote.Notify()
				select {
				case <-wake: // left from the previous iteration
					wake = fx.remote.Notify()
				default:
				}
				sender.Send(dest, "wake up")
				assert.Receive(t, "the wake-up", wake)
				to.Expect("wake up")
			}
		}
	})
}

func TestIdlingDoesNotAllocate(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		assert.Equal(t, "allocations", testing.AllocsPerRun(1000, func() {
			fx.local.NextEvent()
			fx.local.Notify()
		}), 0)
	})
}

func TestChangesReachSubscribers(t *testing.T) {
	a, b := porttest.NewHosts(t)
	var e *engine.Engine
	a.Do(func() { e = enginetest.Open(t, engine.Config{Device: "udp:10.78.0.1"}) })
	in := enginetest.NewRecorder(t, e, enginetest.Ordinary, nil)
	assert.Must(e.Port(1))(t).Subscribe(in.PID)
	expect := func(kind hw.EventKind, state hw.PortState, mtu hw.MTU) {
		t.Helper()
		event := enginetest.NextMessage[*port.Event](in)
		assert.Equal(t, "event", []any{event.Kind, event.Info.State, event.Info.MTU}, []any{kind, state, mtu})
	}
	expect(hw.EventPortActive, hw.PortActive, 1024)
	setMTU(t, a, 9000)
	expect(hw.EventPortChanged, hw.PortActive, 4096)
	assert.OK(t, b.Netlink.LinkSetDown(b.Link("eth0")))
	expect(hw.EventPortDown, hw.PortDown, 4096)
}

func TestOneDeviceMixesPorts(t *testing.T) {
	t.Run("link layers", func(t *testing.T) {
		hwtest.CheckLeaks(t)
		name := "udp::0," + enginetest.NewShmDeviceName() + ",udp::0"
		d := porttest.Open(t, nil, name)
		testPorts(t, d, d, hw.Ethernet, hw.InfiniBand, hw.Ethernet)
		assert.Error(t, assert.Err(d.Register(2, hw.PKey(0x8001))), hw.ErrInvalid, "use a udp or eth port")
	})
	t.Run("framings", func(t *testing.T) {
		a, b := porttest.NewHosts(t)
		const name = "eth:eth0,udp:eth0,eth:eth0:5"
		testPorts(t, porttest.Open(t, a.Host, name), porttest.Open(t, b.Host, name), hw.Ethernet, hw.Ethernet, hw.Ethernet)
	})
}

// testPorts checks that each port of local has the expected link layer, and reaches the
// port with the same number on remote.
func testPorts(t *testing.T, local, remote *porttest.Device, layers ...hw.LinkLayer) {
	assert.Equal(t, "ports", local.Info().Ports, len(layers))
	for i, layer := range layers {
		num := i + 1
		assert.Equal(t, "link layer", assert.Must(local.Port(num))(t).LinkLayer, layer)
		from, to := local.NewQP(hw.RC, num), remote.NewQP(hw.RC, num)
		to.Start(to.AttrFor(from))
		from.Start(from.AttrFor(to)).Send(nil, "hello")
		to.Expect("hello")

		path := from.Endpoint.PathTo(to.Endpoint)
		actual, _ := assert.Must(local.PD.NewAH(num, path))(t).Query()
		assert.Equal(t, "the port of an address handle", actual, num)
		path.Global = false
		assert.Equal(t, "a path without a GRH is rejected", assert.Err(local.PD.NewAH(num, path)) != nil, layer == hw.Ethernet)
	}
}

func TestFailedPortClosesTheOthers(t *testing.T) {
	a, _ := porttest.NewHosts(t)
	assert.Error(t, assert.Err(porttest.TryOpen(t, a.Host, "udp:eth0,eth:eth0,eth:eth9")), hw.ErrNoDevice, "eth9")
	porttest.Open(t, a.Host, "udp:eth0")
}
