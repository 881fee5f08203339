package integration_test

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mthca"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const fillBoth = hw.FillIPCsum | hw.FillL4Csum

// forEachFormatAndLink runs a subtest with two UD QPs for each format, on shm and on udp.
func forEachFormatAndLink(t *testing.T, test func(*testing.T, *endpoint)) {
	forEachFormat(t, func(t *testing.T, f format.Format) {
		for kind, name := range map[string]string{"shm": newFabricName(), "udp": "udp:127.0.0.1:0"} {
			t.Run(kind, func(t *testing.T) {
				sender, _ := openPair(t, name, hw.UD, f, f)
				test(t, sender)
			})
		}
	})
}

// mutate returns the bytes of p unchanged, truncated, padded, with one bit flipped, or
// with a zero TCP or UDP checksum.
func (g generator) mutate(p packet) []byte {
	switch g.IntN(8) {
	case 0:
		return p.bytes[:g.IntN(len(p.bytes))]
	case 1:
		return append(p.bytes, g.randomBytes(1+g.IntN(9))...)
	case 2, 3:
		p.bytes[g.IntN(min(len(p.bytes), 56))] ^= 1 << g.IntN(8)
	case 4:
		p.bytes[g.IntN(len(p.bytes))] ^= 1 << g.IntN(8)
	case 5:
		if p.l4ChecksumOffset > 0 {
			be.PutUint16(p.bytes[p.l4ChecksumOffset:], 0)
		}
	}
	return p.bytes
}

func TestCsumOKAgreesWithGopacket(t *testing.T) {
	forEachFormatAndLink(t, func(t *testing.T, sender *endpoint) {
		g, seen := newGenerator(t), map[gopacketResult]int{}
		for range 3000 {
			payload := g.mutate(g.newRandomPacket())
			c, actual := sender.transfer(payload, 0)
			v := verifyWithGopacket(t, payload)
			if !bytes.Equal(actual, payload) || c.CsumOK() && !v.l4 || c.Flags.Has(hw.IPCsumOK) && !v.ip || v.ipv4 && v.l4 && !c.CsumOK() {
				t.Fatalf("sent     %x\nreceived %x\nwith flags %#x; gopacket reports %+v", payload, actual, c.Flags, v)
			}
			seen[v]++
		}
		assert.Equal(t, "distinct results", len(seen), 6)
		assert.Equal(t, "every result occurred over 100 times", slices.Min(slices.Collect(maps.Values(seen))) > 100, true)
	})
}

func TestOffloadedChecksumsMatchGopacket(t *testing.T) {
	forEachFormatAndLink(t, func(t *testing.T, sender *endpoint) {
		g := newGenerator(t)
		for range 1500 {
			p, flags := g.newRandomPacket(), hw.SendFlags(g.Uint32())&fillBoth
			if g.IntN(10) == 0 { // The HCA must not modify a truncated packet.
				p.bytes, flags = p.bytes[:g.IntN(len(p.bytes))], fillBoth
				p.ipChecksumOffset, p.l4ChecksumOffset = 0, 0
			}
			sent, expected := bytes.Clone(p.bytes), p.bytes
			for _, field := range []struct {
				offset int
				flag   hw.SendFlags
			}{{p.ipChecksumOffset, hw.FillIPCsum}, {p.l4ChecksumOffset, hw.FillL4Csum}} {
				if field.offset == 0 {
					continue
				}
				if copy(sent[field.offset:], g.randomBytes(2)); flags&field.flag == 0 {
					copy(expected[field.offset:][:2], sent[field.offset:])
				}
			}
			if len(sent) <= 256 && g.randomBool() {
				flags |= hw.Inline
			}
			if _, actual := sender.transfer(sent, flags); !bytes.Equal(actual, expected) {
				t.Fatalf("with flags %#x:\n    sent %x\n  actual %x\nexpected %x", flags, sent, actual, expected)
			}
		}
	})
}

// payloadGenerators has one generator per row of the payload table in docs/formats.md.
var payloadGenerators = map[string]func(generator) []byte{
	"IPv4 TCP or UDP":                  func(g generator) []byte { return g.newPacket(packetSpec{zeroChecksum: g.IntN(4) == 0}).bytes },
	"IPv4 TCP or UDP, with IP options": func(g generator) []byte { return g.newPacket(packetSpec{options: true}).bytes },
	"IPv4 TCP or UDP, with trailing padding": func(g generator) []byte {
		return append(g.newPacket(packetSpec{}).bytes, g.randomBytes(1+g.IntN(9))...)
	},
	"IPv4 UDP with checksum 0": func(g generator) []byte { return g.newPacketWithoutUDPChecksum(false) },
	"IPv4, wrong TCP or UDP checksum": func(g generator) []byte {
		p := g.newPacket(packetSpec{})
		return g.corruptChecksum(p.bytes, p.l4ChecksumOffset)
	},
	"IPv4 fragment":          func(g generator) []byte { return g.newPacket(packetSpec{fragment: true}).bytes },
	"IPv4, another protocol": func(g generator) []byte { return g.newPacket(packetSpec{protocol: layers.IPProtocolICMPv4}).bytes },
	"IPv4, wrong header checksum": func(g generator) []byte {
		p := g.newPacket(packetSpec{})
		return g.corruptChecksum(p.bytes, p.ipChecksumOffset)
	},
	"IPv6 TCP or UDP":          func(g generator) []byte { return g.newPacket(packetSpec{ipv6: true}).bytes },
	"IPv6 UDP with checksum 0": func(g generator) []byte { return g.newPacketWithoutUDPChecksum(true) },
	"IPv6, wrong TCP or UDP checksum": func(g generator) []byte {
		p := g.newPacket(packetSpec{ipv6: true})
		return g.corruptChecksum(p.bytes, p.l4ChecksumOffset)
	},
	"IPv6 extension header or fragment": func(g generator) []byte {
		return g.newPacket(packetSpec{ipv6: true, options: true, fragment: g.randomBool()}).bytes
	},
	"IPv6, another protocol": func(g generator) []byte {
		return g.newPacket(packetSpec{ipv6: true, protocol: layers.IPProtocolICMPv6}).bytes
	},
	"Shorter than its IP length field": func(g generator) []byte { b := g.newRandomPacket().bytes; return b[:g.IntN(len(b))] },
	"EtherType is not IP":              func(g generator) []byte { return append([]byte{0x08, 0x06}, g.newRandomPacket().bytes[2:]...) },
}

func (g generator) newPacketWithoutUDPChecksum(ipv6 bool) []byte {
	p := g.newPacket(packetSpec{ipv6: ipv6, protocol: layers.IPProtocolUDP})
	be.PutUint16(p.bytes[p.l4ChecksumOffset:], 0)
	return p.bytes
}

// corruptChecksum sets the checksum at offset to a different, non-zero value.
func (g generator) corruptChecksum(payload []byte, offset int) []byte {
	be.PutUint16(payload[offset:], uint16((uint32(be.Uint16(payload[offset:]))+g.Uint32N(0xfffe))%0xffff+1))
	return payload
}

// readDocumentedTable returns the cells of the payload table in docs/formats.md, by
// payload and format.
func readDocumentedTable(t *testing.T) map[string]map[string]string {
	_, text, _ := strings.Cut(string(assert.Must(os.ReadFile("../../../../docs/formats.md"))(t)), "| Payload | "+strings.Join(soft.Formats(), " | ")+" |\n")
	text, _, _ = strings.Cut(text, "\n\n")
	table := map[string]map[string]string{}
	for _, line := range strings.Split(text, "\n")[1:] {
		cells := strings.Split(strings.Trim(line, "| "), " | ")
		table[cells[0]] = map[string]string{}
		for i, name := range soft.Formats() {
			table[cells[0]][name] = cells[1+i]
		}
	}
	return table
}

func TestChecksumFlagsMatchDocumentedTable(t *testing.T) {
	table := readDocumentedTable(t)
	names := slices.Sorted(maps.Keys(payloadGenerators))
	assert.Equal(t, "rows", slices.Sorted(maps.Keys(table)), names)
	labels := map[hw.CompletionFlags]string{0: "none", hw.IPCsumOK: "IP", hw.IPCsumOK | hw.L4CsumOK: "all"}
	forEachFormatAndLink(t, func(t *testing.T, sender *endpoint) {
		g := newGenerator(t)
		for _, name := range names {
			for range 40 {
				c, _ := sender.transfer(payloadGenerators[name](g), 0)
				assert.Equal(t, name, labels[c.Flags&^hw.HasGRH], table[name][sender.Info().Format])
			}
		}
	})
}

// An alwaysVerifiedFormat reports correct checksums for every receive.
type alwaysVerifiedFormat struct{ commander }

type alwaysVerifiedReader struct{ format.CQReader }

func (f alwaysVerifiedFormat) CQReader(r format.Ring) format.CQReader {
	return alwaysVerifiedReader{f.commander.CQReader(r)}
}

func (r alwaysVerifiedReader) Read(dst []hw.Completion) int {
	n := r.CQReader.Read(dst)
	for i := range dst[:n] {
		if dst[i].Op.IsRecv() {
			dst[i].Flags |= hw.IPCsumOK | hw.L4CsumOK
		}
	}
	return n
}

func TestChecksumOffloadRequiresUDAndCapability(t *testing.T) {
	const queryDevLim = 0x03
	withoutOffload := interceptedFormat{mthca.Format{}, func(c format.Command, firmware format.Firmware) error {
		err := firmware(c)
		if c.Op == queryDevLim {
			c.Mailbox[0x47] &^= 0x80
		}
		return err
	}}
	for supported, f := range map[bool]commander{true: mthca.Format{}, false: withoutOffload} {
		for _, typ := range []hw.QPType{hw.RC, hw.UC, hw.UD, hw.GSI} {
			sender, _ := openPair(t, newFabricName(), typ, f, alwaysVerifiedFormat{f})
			assert.Equal(t, "the capability", sender.Info().Caps.Has(hw.CapChecksums), supported)
			offloads := supported && typ == hw.UD
			c, _ := sender.transfer([]byte("not IP"), 0)
			assert.Equal(t, "checksum flags reported on "+typ.String(), c.NDISChecksums() != 0, offloads)
			for _, flag := range []hw.SendFlags{hw.FillIPCsum, hw.FillL4Csum} {
				if !offloads {
					assert.Error(t, sender.postSend(nil, flag), hw.ErrInvalid, "a UD QP on a device with CapChecksums")
				}
			}
		}
	}
}

func TestClearingInitHCAFlagsDisablesOffload(t *testing.T) {
	const initHCA = 0x07
	for _, cleared := range []byte{0, 0x38} {
		f := interceptedFormat{mthca.Format{}, func(c format.Command, firmware format.Firmware) error {
			if c.Op == initHCA {
				c.Mailbox[0x17] &^= cleared
			}
			return firmware(c)
		}}
		sender, _ := openPair(t, newFabricName(), hw.UD, f, f)
		p := newGenerator(t).newPacket(packetSpec{})
		c, _ := sender.transfer(p.bytes, 0)
		assert.Equal(t, "verified", c.NDISChecksums() != 0, cleared == 0)

		blank := bytes.Clone(p.bytes)
		be.PutUint16(blank[p.ipChecksumOffset:], 0)
		be.PutUint16(blank[p.l4ChecksumOffset:], 0)
		_, actual := sender.transfer(blank, fillBoth)
		assert.Equal(t, "received payload", actual, map[byte][]byte{0: p.bytes, 0x38: blank}[cleared])
	}
}
