package eth_test

import (
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

// newFrame returns a frame for fx.to, edited by change unless that is nil.
func (fx *fixture) newFrame(t *testing.T, payload string, change func(*wire.Frame)) []byte {
	f := fx.to.NewDatagram(payload)
	f.Envelope = wire.Envelope{
		Framing: wire.RoCEv1, Global: true,
		Ethernet: wire.Ethernet{Dst: porttest.MACOf(fx.b), Src: otherMAC},
		GRH:      wire.GRH{SGID: ibproto.LinkLocalGID(otherMAC), DGID: fx.path.DGID},
	}
	if change != nil {
		change(&f)
	}
	return porttest.EncodeFrame(t, f)
}

func withVLAN(id uint16) func(*wire.Frame) {
	return func(f *wire.Frame) { f.Ethernet.VLAN = wire.VLAN{Tagged: true, ID: id} }
}

func TestFrameCarriesEveryPathField(t *testing.T) {
	for name, tag := range map[string]wire.VLAN{"eth:eth0": {}, "eth:eth0:5": {Tagged: true, ID: 5, Priority: 6}} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t, name)
			tap, path := porttest.NewTap(t, fx.b), fx.path
			path.GIDIndex, path.SL, path.HopLimit, path.TrafficClass, path.FlowLabel = 1, 6, 9, 0x2a, 0xabcde
			assert.Equal(t, "SL", fx.from.Ping(path, fx.to).SL, tag.Priority)

			f := tap.ReadFrame()
			assert.Equal(t, "ICRC", f.ICRC, wire.CRCGood)
			assert.Equal(t, "MACs", f.Ethernet, wire.Ethernet{Dst: porttest.MACOf(fx.b), Src: porttest.MACOf(fx.a), Type: wire.EtherTypeRoCEv1})
			assert.Equal(t, "GRH", f.GRH, wire.GRH{
				HopLimit: 9, TrafficClass: 0x2a, FlowLabel: 0xabcde, PayloadLen: 28, SGID: porttest.ParseGID("10.78.0.1"), DGID: path.DGID,
			})
			f.Ethernet.VLAN = tag
			assert.Equal(t, "captured", slices.Concat(fx.local.DrainCaptured(), fx.remote.DrainCaptured()), []porttest.Frame{f, f})
		})
	}
}

func TestUntaggedPortDropsTaggedFrames(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	porttest.NewTap(t, fx.a).Write(fx.newFrame(t, "VLAN 5", withVLAN(5)), fx.newFrame(t, "priority only", withVLAN(0)), fx.newFrame(t, "untagged", nil))
	fx.to.Expect("priority only", "untagged")
}

func TestTaggedPortReceivesOnlyItsVLANs(t *testing.T) {
	fx := newFixture(t, "eth:eth0:5")
	tap := porttest.NewTap(t, fx.a)
	serviceTag := fx.newFrame(t, "802.1ad", withVLAN(5))
	serviceTag[12], serviceTag[13] = 0x88, 0xa8
	writeFrames := func() {
		tap.Write(fx.newFrame(t, "untagged", nil), fx.newFrame(t, "0", withVLAN(0)), serviceTag, fx.newFrame(t, "6", withVLAN(6)), fx.newFrame(t, "5", withVLAN(5)))
	}
	writeFrames()
	fx.to.Expect("5")
	assert.Must(fx.remote.Register(1, hw.VLAN(6)))(t)
	assert.Equal(t, "VLANs", fx.remote.PortInfo().VLANs, []hw.VLAN{5, 6})
	writeFrames()
	fx.to.Expect("6", "5")
	assert.OK(t, fx.remote.Unregister(1, hw.VLAN(6)))
	writeFrames()
	fx.to.Expect("5")
}

// veth filters no VLANs, so this checks the promiscuity count that a filtering driver would get.
func TestVLANsEnablePromiscuousMode(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	promiscuous := func() bool { return fx.b.Link("eth0").Attrs().Promisc > 0 }
	seen := []bool{promiscuous()}
	for _, vlan := range []hw.VLAN{5, 6} {
		assert.Must(fx.remote.Register(1, vlan))(t)
	}
	for _, vlan := range []hw.VLAN{5, 6} {
		seen = append(seen, promiscuous())
		assert.OK(t, fx.remote.Unregister(1, vlan))
	}
	seen = append(seen, promiscuous())
	porttest.Open(t, fx.b.Host, "eth:eth0:7")
	assert.Equal(t, "promiscuous with 0, 2, 1 and 0 VLANs, and a tagged port", append(seen, promiscuous()), []bool{false, true, true, false, true})
}

func TestPacketLengthComesFromGRH(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	porttest.NewTap(t, fx.a).Write(append(fx.newFrame(t, "padded", nil), 1, 2, 3, 4, 5))
	fx.to.Expect("padded")
}

func TestBadFramesAreCountedAndOthersIgnored(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	tap, whole := porttest.NewTap(t, fx.a), fx.newFrame(t, "whole", nil)
	malformed := 0
	for n := wire.EthernetSize; n < len(whole); n++ {
		tap.Write(whole[:n])
		malformed++
	}
	const grh = wire.EthernetSize
	for _, corruption := range []struct{ at, xor byte }{{grh, 0x20}, {grh + 4, 0xff}, {grh + 5, whole[grh+5]}, {grh + 6, 1}} {
		frame := slices.Clone(whole)
		frame[corruption.at] ^= corruption.xor // the version, the length twice, and the next header
		tap.Write(frame)
		malformed++
	}
	corrupt := slices.Clone(whole)
	corrupt[len(corrupt)-8] ^= 1
	tap.Write(corrupt,
		fx.newFrame(t, "another MAC", func(f *wire.Frame) { f.Ethernet.Dst[5]++ }),
		fx.newFrame(t, "another GID", func(f *wire.Frame) { f.GRH.DGID[15]++ }),
		fx.newFrame(t, "broadcast", func(f *wire.Frame) { f.Ethernet.Dst = hw.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff} }),
		whole)
	fx.to.Expect("whole")
	assert.Equal(t, "counters", fx.remote.PortCounters(), hw.Counters{PacketsReceived: 1, BadICRC: 1, Malformed: uint64(malformed)})
	captured := fx.remote.DrainCaptured()
	assert.Equal(t, "captured, and the ICRC of the corrupt one", []any{len(captured), captured[malformed].ICRC}, []any{malformed + 2, wire.CRCBad})
}

func TestSelfAddressedFramesUseLoopbackQueue(t *testing.T) {
	fx := newFixture(t, "eth:eth0")
	tap, group := porttest.NewTap(t, fx.b), porttest.ParseGID("ff12::1:2")
	for _, own := range []hw.GID{fx.from.Endpoint.GID, porttest.ParseGID("10.78.0.1")} {
		messages := slices.Repeat([]string{"to myself"}, porttest.Depth)
		fx.from.Send(fx.from.DestForPath(porttest.PathTo(own), fx.from.Num()), messages...)
		fx.from.Expect(messages...)
	}
	assert.OK(t, fx.from.Join(group))
	fx.from.Send(fx.from.DestForPath(porttest.PathTo(group), hw.MulticastQPN), "to all")
	fx.from.Expect("to all")
	f := tap.ReadFrame()
	assert.Equal(t, "first frame on the wire", []any{string(f.Payload), f.Ethernet.Dst}, []any{"to all", hw.MAC{0x33, 0x33, 0, 1, 0, 2}})
}
