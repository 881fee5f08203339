package wireutil

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/wire"
)

func TestRequestOpcode(t *testing.T) {
	for _, c := range []struct {
		service  hw.QPType
		op       hw.Opcode
		expected [4]wire.Opcode // first, middle, last, only
	}{
		{hw.RC, hw.OpSend, [4]wire.Opcode{0x00, 0x01, 0x02, 0x04}},
		{hw.RC, hw.OpSendImm, [4]wire.Opcode{0x00, 0x01, 0x03, 0x05}},
		{hw.RC, hw.OpSendInvalidate, [4]wire.Opcode{0x00, 0x01, 0x16, 0x17}},
		{hw.RC, hw.OpWrite, [4]wire.Opcode{0x06, 0x07, 0x08, 0x0a}},
		{hw.RC, hw.OpWriteImm, [4]wire.Opcode{0x06, 0x07, 0x09, 0x0b}},
		{hw.RC, hw.OpRead, [4]wire.Opcode{0x0c, 0x0c, 0x0c, 0x0c}},
		{hw.RC, hw.OpCompareSwap, [4]wire.Opcode{0x13, 0x13, 0x13, 0x13}},
		{hw.RC, hw.OpFetchAdd, [4]wire.Opcode{0x14, 0x14, 0x14, 0x14}},
		{hw.UC, hw.OpSend, [4]wire.Opcode{0x20, 0x21, 0x22, 0x24}},
		{hw.UC, hw.OpSendImm, [4]wire.Opcode{0x20, 0x21, 0x23, 0x25}},
		{hw.UC, hw.OpWrite, [4]wire.Opcode{0x26, 0x27, 0x28, 0x2a}},
		{hw.UC, hw.OpWriteImm, [4]wire.Opcode{0x26, 0x27, 0x29, 0x2b}},
		{hw.UD, hw.OpSend, [4]wire.Opcode{0x64, 0x64, 0x64, 0x64}},
		{hw.UD, hw.OpSendImm, [4]wire.Opcode{0x65, 0x65, 0x65, 0x65}},
	} {
		actual := listOpcodesByPosition(func(first, last bool) wire.Opcode { return RequestOpcode(c.service, c.op, first, last) })
		assert.Equal(t, fmt.Sprint(c.service, c.op), actual, c.expected)
	}
	assert.Equal(t, "read response", listOpcodesByPosition(ReadResponseOpcode), [4]wire.Opcode{0x0d, 0x0e, 0x0f, 0x10})
}

func listOpcodesByPosition(f func(first, last bool) wire.Opcode) [4]wire.Opcode {
	return [4]wire.Opcode{f(true, false), f(false, false), f(false, true), f(true, true)}
}

func TestOpcodeClassificationRoundTrip(t *testing.T) {
	for i := range 256 {
		op := wire.Opcode(i)
		if KindOf(op) == KindRequest {
			assert.Equal(t, "request", RequestOpcode(ServiceOf(op), OperationOf(op), IsFirst(op), IsLast(op)), op)
		} else if KindOf(op) == KindReadResponse {
			assert.Equal(t, "response", ReadResponseOpcode(IsFirst(op), IsLast(op)), op)
		}
	}
}

func TestSyndromes(t *testing.T) {
	for s, expected := range map[wire.Syndrome]struct {
		name   string
		status hw.Status
	}{
		0x00: {"ACK", hw.Success},
		0x1f: {"ACK", hw.Success},
		0x20: {"RNR NAK 655.36ms", hw.RNRRetryExceeded},
		0x2c: {"RNR NAK 640µs", hw.RNRRetryExceeded},
		0x40: {"syndrome 0x40", hw.BadResponse},
		0x60: {"NAK PSN sequence error", hw.RetryExceeded},
		0x61: {"NAK invalid request", hw.RemoteInvalidRequest},
		0x62: {"NAK remote access error", hw.RemoteAccessError},
		0x63: {"NAK remote operation error", hw.RemoteOperationError},
		0x65: {"syndrome 0x65", hw.BadResponse},
		0x80: {"syndrome 0x80", hw.BadResponse},
	} {
		assert.Equal(t, "name", s.String(), expected.name)
		assert.Equal(t, expected.name, StatusOf(s), expected.status)
	}
	for _, status := range []hw.Status{hw.RemoteInvalidRequest, hw.RemoteAccessError, hw.RemoteOperationError} {
		assert.Equal(t, "status of its NAK", StatusOf(NewNAK(status)), status)
	}
	assert.Equal(t, "RNR NAK", NewRNRNAK(12), 0x2c)
}

func TestActiveMTUIsLargestThatFits(t *testing.T) {
	for interfaceMTU, expected := range map[int]hw.MTU{
		0: 0, 351: 0, 352: 256, 1500: 1024, 2143: 1024, 2144: 2048, 4191: 2048, 4192: 4096, 9000: 4096, 65536: 4096,
	} {
		actual, ok := ActiveMTU(interfaceMTU)
		assert.Equal(t, fmt.Sprint("interface MTU ", interfaceMTU), actual, expected)
		assert.Equal(t, "ok", ok, expected != 0)
	}
}

func TestFlowsVerifyPackedFrames(t *testing.T) {
	addr := netip.MustParseAddrPort
	v4 := wire.GRH{HopLimit: 64, SGID: wire.GIDOf(netip.MustParseAddr("10.0.0.1")), DGID: wire.GIDOf(netip.MustParseAddr("10.0.0.2"))}
	v6 := wire.GRH{FlowLabel: 5, SGID: wire.GIDOf(netip.MustParseAddr("fd00::1")), DGID: wire.GIDOf(netip.MustParseAddr("fd00::2"))}
	udp, tagged := wire.UDP{SrcPort: 49153, DstPort: wire.UDPPort}, wire.Ethernet{VLAN: wire.VLAN{Tagged: true}}
	for name, c := range map[string]struct {
		envelope wire.Envelope
		flows    []icrc.Flow // besides NewFlow's
	}{
		"LRH":         {wire.Envelope{Framing: wire.InfiniBand, LRH: wire.LRH{VL: 3, DLID: 1, SLID: 2}}, nil},
		"LRH and GRH": {wire.Envelope{Framing: wire.InfiniBand, Global: true, GRH: v6}, []icrc.Flow{NewGRHFlow(&v6)}},
		"RoCEv1":      {wire.Envelope{Framing: wire.RoCEv1, Ethernet: tagged, Global: true, GRH: v6}, []icrc.Flow{NewGRHFlow(&v6)}},
		"IPv4": {
			wire.Envelope{Framing: wire.RoCEv2, Global: true, GRH: v4, UDP: udp, ID: 0xbeef},
			[]icrc.Flow{NewUDPFlow(addr("10.0.0.1:49153"), addr("[::ffff:10.0.0.2]:4791"))},
		},
		"IPv6": {
			wire.Envelope{Framing: wire.RoCEv2, Ethernet: tagged, Global: true, GRH: v6, UDP: udp},
			[]icrc.Flow{NewUDPFlow(addr("[fd00::1]:49153"), addr("[fd00::2%eth0]:4791"))},
		},
	} {
		f := wire.Frame{Envelope: c.envelope, Header: wire.Header{Opcode: wire.SendOnly}, Payload: []byte("123456789")}
		b := make([]byte, f.Size())
		assert.Must(f.Put(b))(t)
		packet := b[f.Envelope.Size():][:wire.SendOnly.PacketSize(len(f.Payload))]
		for _, flow := range append(c.flows, NewFlow(&f.Envelope)) {
			assert.Equal(t, name, flow.VerifyICRC(packet, f.ID), true)
		}
		assert.Equal(t, name+": allocations", testing.AllocsPerRun(10, func() { NewFlow(&f.Envelope) }), 0)
	}
}

func BenchmarkNewUDPFlow(b *testing.B) {
	addr := netip.MustParseAddrPort("10.0.0.1:4791")
	for b.Loop() {
		NewUDPFlow(addr, addr)
	}
}
