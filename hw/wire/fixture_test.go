package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func assertBytesEqual(t *testing.T, label string, actual, expected []byte) {
	t.Helper()
	if !bytes.Equal(actual, expected) {
		t.Fatalf("%s:\n  actual %x\nexpected %x", label, actual, expected)
	}
}

func assertErrorIs(t *testing.T, label string, actual, expected error) {
	t.Helper()
	if !errors.Is(actual, expected) {
		t.Fatalf("%s: actual error %v, expected %v", label, actual, expected)
	}
}

func decodeHex(tb testing.TB, s string) []byte {
	tb.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		tb.Fatal(err)
	}
	return b
}

func parseGID(s string) hw.GID { return GIDOf(netip.MustParseAddr(s)) }

// newEnvelopes returns one envelope for each combination of headers, by name.
func newEnvelopes() map[string]Envelope {
	lrh := LRH{VL: 7, SL: 3, DLID: 0x1234, SLID: 0x5678}
	untagged := Ethernet{Dst: hw.MAC{2, 0, 0, 0, 0, 2}, Src: hw.MAC{2, 0, 0, 0, 0, 1}}
	tagged := untagged
	tagged.VLAN = VLAN{Tagged: true, Priority: 3, ID: 100}
	v6 := GRH{TrafficClass: 0x68, FlowLabel: 0x12345, HopLimit: 64, SGID: parseGID("fd00::1"), DGID: parseGID("fd00::2")}
	v4 := GRH{TrafficClass: 0x68, HopLimit: 64, SGID: parseGID("10.0.0.1"), DGID: parseGID("10.0.0.2")}
	udp := UDP{SrcPort: 0xc001, DstPort: UDPPort}
	return map[string]Envelope{
		"local":       {Framing: InfiniBand, LRH: lrh},
		"global":      {Framing: InfiniBand, LRH: lrh, Global: true, GRH: v6},
		"RoCEv1":      {Framing: RoCEv1, Ethernet: untagged, Global: true, GRH: v6},
		"RoCEv1 VLAN": {Framing: RoCEv1, Ethernet: tagged, Global: true, GRH: v4},
		"IPv4":        {Framing: RoCEv2, Ethernet: untagged, Global: true, GRH: v4, UDP: udp, ID: 0xbeef},
		"IPv6":        {Framing: RoCEv2, Ethernet: untagged, Global: true, GRH: v6, UDP: udp},
		"IPv6 VLAN":   {Framing: RoCEv2, Ethernet: tagged, Global: true, GRH: v6, UDP: udp},
	}
}

func forEachEnvelope(t *testing.T, test func(*testing.T, Envelope)) {
	t.Helper()
	for name, e := range newEnvelopes() {
		t.Run(name, func(t *testing.T) { test(t, e) })
	}
}

// newFullHeader returns a header in which every field has a distinct non-zero value.
func newFullHeader(op Opcode) Header {
	return Header{
		Opcode: op, Solicited: true, AckRequest: true, BECN: true, PKey: 0x8001, DestQPN: 0x111213, PSN: 0x212223,
		QKey: 0x31323334, SrcQPN: 0x414243, Remote: hw.Remote{Addr: 0x5152535455565758, RKey: 0x61626364},
		DMALen: 0x71727374, Operand: 0x8182838485868788, Compare: 0x9192939495969798,
		Syndrome: NAKRemoteAccess, MSN: 0xa1a2a3, Original: 0xb1b2b3b4b5b6b7b8, Imm: 0xc1c2c3c4,
	}
}

func listKnownOpcodes() (all []Opcode) {
	for op := range 256 {
		if Opcode(op).isKnown() {
			all = append(all, Opcode(op))
		}
	}
	return all
}

// packFrame serializes f into a buffer that is prefilled with 0xaa.
func packFrame(tb testing.TB, f *Frame) []byte {
	tb.Helper()
	b := bytes.Repeat([]byte{0xaa}, f.Size())
	if n, err := f.Put(b); err != nil || n != len(b) {
		tb.Fatalf("Put = %d, %v; expected %d bytes", n, err, len(b))
	}
	return b
}

// packSendFrame returns a serialized RC send in e.
func packSendFrame(tb testing.TB, e Envelope, payloadLen int) []byte {
	tb.Helper()
	return packFrame(tb, &Frame{Envelope: e, Header: newFullHeader(SendOnly), Payload: generatePayload(payloadLen)})
}

// mustParse parses b, and fails the test on an error or a bad CRC.
func mustParse(t *testing.T, link hw.LinkLayer, b []byte) (f Frame) {
	t.Helper()
	if crcs, err := f.Parse(link, b); err != nil || !crcs.OK() {
		t.Fatalf("Parse(%x) = %+v, %v", b, crcs, err)
	}
	return f
}

func generatePayload(n int) []byte { return assert.RandomBytes(byte(n), n) }
