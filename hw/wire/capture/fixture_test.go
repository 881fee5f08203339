package capture

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

var epoch = time.Date(2026, 1, 2, 3, 4, 5, 678901234, time.UTC)

func readFile(tb testing.TB, name string) []byte {
	tb.Helper()
	b, err := os.ReadFile(name)
	assert.OK(tb, err)
	return b
}

// newEnvelope returns an envelope from src to dst, or one without a GRH if src is empty.
func newEnvelope(framing wire.Framing, src, dst string) wire.Envelope {
	e := wire.Envelope{
		Framing: framing, Global: src != "", ID: 0xfffe,
		LRH:      wire.LRH{VL: 1, SL: 2, DLID: 3, SLID: 4},
		Ethernet: wire.Ethernet{Dst: hw.MAC{2, 0, 0, 0, 0, 2}, Src: hw.MAC{2, 0, 0, 0, 0, 1}},
		UDP:      wire.UDP{SrcPort: 0xc001, DstPort: wire.UDPPort, Checksum: 1},
	}
	if e.Global {
		e.GRH = wire.GRH{
			TrafficClass: 0x68, FlowLabel: 0x12345, HopLimit: 63,
			SGID: wire.GIDOf(netip.MustParseAddr(src)), DGID: wire.GIDOf(netip.MustParseAddr(dst)),
		}
	}
	return e
}

var (
	local = newEnvelope(wire.InfiniBand, "", "")
	ipv4  = newEnvelope(wire.RoCEv2, "10.0.0.1", "10.0.0.2")
	ipv6  = newEnvelope(wire.RoCEv2, "fd00::1", "fd00::2")
)

func packFrame(tb testing.TB, f *wire.Frame) []byte {
	tb.Helper()
	b := make([]byte, f.Size())
	_, err := f.Put(b)
	assert.OK(tb, err)
	return b
}

// packSend returns a serialized RC send with n zero bytes.
func packSend(tb testing.TB, e wire.Envelope, n int) []byte {
	tb.Helper()
	h := wire.Header{Opcode: wire.SendOnly, PKey: wire.DefaultPKey, DestQPN: 17, PSN: 5}
	return packFrame(tb, &wire.Frame{Envelope: e, Header: h, Payload: make([]byte, n)})
}

// flipBit returns a copy of b with the low bit of b[len(b)-fromEnd] inverted.
func flipBit(b []byte, fromEnd int) []byte {
	b = bytes.Clone(b)
	b[len(b)-fromEnd] ^= 1
	return b
}

// writePcap returns a pcap file with the given records.
func writePcap(tb testing.TB, linkType layers.LinkType, records ...[]byte) []byte {
	tb.Helper()
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	assert.OK(tb, w.WriteFileHeader(1<<16, linkType))
	for _, r := range records {
		assert.OK(tb, w.WritePacket(gopacket.CaptureInfo{Timestamp: epoch, CaptureLength: len(r), Length: len(r)}, r))
	}
	return file.Bytes()
}

// readAll returns the packets of file, its summary, and any error other than io.EOF.
func readAll(file []byte, ports ...uint16) (packets []Packet, s Summary, err error) {
	r, err := NewReader(bytes.NewReader(file))
	if err != nil {
		return nil, Summary{}, err
	}
	for r.Ports = ports; ; {
		p, err := r.Next()
		if errors.Is(err, io.EOF) {
			return packets, r.Summary(), nil
		} else if err != nil {
			return packets, r.Summary(), err
		}
		packets = append(packets, p)
	}
}

func mustReadPackets(t *testing.T, file []byte, ports ...uint16) []Packet {
	t.Helper()
	packets, _, err := readAll(file, ports...)
	assert.OK(t, err)
	return packets
}

// formatICRCStatuses returns one character per packet: + for good, x for bad, ? for unchecked.
func formatICRCStatuses(packets []Packet) string {
	var s strings.Builder
	for _, p := range packets {
		s.WriteByte("?+x"[p.ICRC])
	}
	return s.String()
}

func verifyEthernetFrames(t *testing.T, frames ...[]byte) string {
	t.Helper()
	return formatICRCStatuses(mustReadPackets(t, writePcap(t, layers.LinkTypeEthernet, frames...)))
}

// writePcapng returns the file that a Writer produces from frames.
func writePcapng(tb testing.TB, frames ...wire.Frame) []byte {
	tb.Helper()
	var file bytes.Buffer
	w := NewWriter(&file)
	for _, f := range frames {
		assert.OK(tb, w.Write(epoch, f.Framing.LinkLayer(), packFrame(tb, &f)))
	}
	assert.OK(tb, w.Close())
	return file.Bytes()
}
