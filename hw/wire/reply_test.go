package wire_test

import (
	"net/netip"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestReplyPath(t *testing.T) {
	parseGID := func(addr string) hw.GID { return wire.GIDOf(netip.MustParseAddr(addr)) }
	port := &hw.PortInfo{LinkLayer: hw.Ethernet, GIDs: []hw.GID{{}, parseGID("10.0.0.1"), parseGID("fe80::1"), parseGID("fd00::1"), parseGID("10.0.1.1")}}
	received := hw.Completion{Op: hw.OpRecv, Len: hw.GRHSize, Flags: hw.HasGRH, SLID: 5000, SL: 3}
	area := make([]byte, hw.GRHSize)
	for _, tc := range []struct {
		framing      wire.Framing
		from, to     string
		index, class uint8
	}{
		{wire.RoCEv2, "10.0.0.2", "10.0.1.1", 4, 0x28}, // ECN bits cleared
		{wire.RoCEv2, "10.0.0.2", "239.0.0.1", 1, 0x28},
		{wire.RoCEv2, "fd00::2", "ff15::1", 3, 0x28},
		{wire.RoCEv2, "fe80::2", "ff15::1", 2, 0x28},
		{wire.RoCEv1, "fe80::2", "239.0.0.1", 2, 0x2b},
	} {
		e := wire.Envelope{Framing: tc.framing, Global: true, GRH: wire.GRH{TrafficClass: 0x2b, HopLimit: 1, SGID: parseGID(tc.from), DGID: parseGID(tc.to)}}
		e.PutGRHArea(area, wire.MinPacketSize)
		assert.Equal(t, "reply to a datagram for "+tc.to, assert.Must(wire.ReplyPath(port, &received, area))(t),
			hw.Path{DLID: 5000, SL: 3, Global: true, GIDIndex: tc.index, HopLimit: 64, TrafficClass: tc.class, DGID: parseGID(tc.from)})
	}

	both := &hw.PortInfo{LinkLayer: hw.Ethernet, GIDs: []hw.GID{parseGID("fd00::1"), parseGID("fd00::1")}, GIDTypes: []hw.GIDType{hw.GIDRoCEv1, hw.GIDRoCEv2}}
	for index, framing := range []wire.Framing{wire.RoCEv1, wire.RoCEv2} {
		e, area := wire.Envelope{Framing: framing, Global: true, GRH: wire.GRH{SGID: parseGID("fd00::2"), DGID: parseGID("fd00::1")}}, make([]byte, hw.GRHSize)
		e.PutGRHArea(area, wire.MinPacketSize)
		assert.Equal(t, "GID of the same version", int(assert.Must(wire.ReplyPath(both, &received, area))(t).GIDIndex), index)
	}

	assertRejected := func(port *hw.PortInfo, c hw.Completion, area []byte, cause string) {
		t.Helper()
		assert.Error(t, assert.Err(wire.ReplyPath(port, &c, area)), hw.ErrInvalid, cause)
	}
	assertRejected(port, received, area[:39], "truncated")
	assertRejected(&hw.PortInfo{GIDs: []hw.GID{{}}}, received, area, "no source GID")
	assertRejected(port, hw.Completion{Op: hw.OpRecv, Len: hw.GRHSize}, area, "needs a GRH")
	assertRejected(port, hw.Completion{Op: hw.OpSend, Len: hw.GRHSize}, area, "successful UD receive")
	received.Status = hw.Flushed
	assertRejected(port, received, area, "successful UD receive")
}
