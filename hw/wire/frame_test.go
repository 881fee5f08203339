package wire

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestFrameRoundTripForEveryOpcodeAndEnvelope(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		for _, op := range listKnownOpcodes() {
			for _, n := range []int{0, 1, 2, 3, 4, MaxPayloadSize} {
				if n > 0 && !op.Has(Payload) {
					break
				}
				b := packFrame(t, &Frame{Envelope: e, Header: newFullHeader(op), Payload: generatePayload(n)})
				actual := mustParse(t, e.Framing.LinkLayer(), b)
				assertBytesEqual(t, "payload", actual.Payload, generatePayload(n))
				assertBytesEqual(t, op.String(), packFrame(t, &actual), b)
			}
		}
	})
}

func TestPublicVectors(t *testing.T) {
	dir := os.Getenv("DPENG_VECTORS")
	if dir == "" {
		t.Skip("set DPENG_VECTORS to a directory with third-party frames in public/*.hex")
	}
	names, _ := filepath.Glob(filepath.Join(dir, "public", "*.hex"))
	assert.Equal(t, "some vectors found", len(names) > 0, true)
	for _, name := range names {
		text, err := os.ReadFile(name)
		assertErrorIs(t, name, err, nil)
		b, link := decodeHex(t, string(text)), hw.Ethernet
		if strings.HasPrefix(filepath.Base(name), "ib_") {
			link = hw.InfiniBand
		}
		f := mustParse(t, link, b)
		assert.Equal(t, name+" has a good VCRC", assert.Must(f.Parse(link, b))(t).VCRC == CRCGood, link == hw.InfiniBand)
		assertBytesEqual(t, name, packFrame(t, &f), b)
	}
}

func TestParseIgnoresTrailingBytes(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		padded := append(packSendFrame(t, e, 1), 0xde, 0xad, 0xbe, 0xef, 0, 0)
		assertBytesEqual(t, "payload", mustParse(t, e.Framing.LinkLayer(), padded).Payload, generatePayload(1))
	})
}

func TestTruncatedFrameHasUncheckedCRCs(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		b, end := packSendFrame(t, e, 8), e.Size()+SendOnly.PacketSize(8)
		for n := range b {
			expected, expectedErr := CRCs{}, ErrTruncated
			if n >= end { // Only the VCRC is missing.
				expected, expectedErr = CRCs{ICRC: CRCGood}, nil
			}
			crcs, err := new(Frame).Parse(e.Framing.LinkLayer(), b[:n:n])
			assertErrorIs(t, fmt.Sprint(n, " bytes"), err, expectedErr)
			assert.Equal(t, "CRCs", crcs, expected)
		}
	})
}

func TestParseRejectsMalformedEnvelopes(t *testing.T) {
	for _, c := range []struct {
		name, envelope string
		offset         int
		value          byte
		expected       error
		framing        Framing
	}{
		{"raw packet", "local", 1, 0, ErrNotRDMA, 0},
		{"link version", "local", 0, 1, ErrVersion, 0},
		{"length below BTH size", "local", 5, 5, ErrLength, InfiniBand},
		{"LRH and GRH disagree", "global", 13, 16, ErrLength, InfiniBand},
		{"GRH version", "RoCEv1", 14, 0x40, ErrVersion, RoCEv1},
		{"ARP", "IPv4", 13, 6, ErrNotRDMA, 0},
		{"TCP", "IPv4", 23, 6, ErrNotRDMA, 0},
		{"header length", "IPv4", 14, 0x44, ErrLength, 0},
		{"options", "IPv4", 14, 0x46, ErrIPOptions, RoCEv2},
		{"first fragment", "IPv4", 20, 0x20, ErrFragment, RoCEv2},
		{"later fragment", "IPv4", 21, 1, ErrNotRDMA, 0},
		{"IP and UDP disagree", "IPv6", 19, 24, ErrLength, RoCEv2},
	} {
		e := newEnvelopes()[c.envelope]
		link, b := e.Framing.LinkLayer(), packSendFrame(t, e, 8)
		b[c.offset] = c.value
		_, err := e.Parse(link, b)
		assertErrorIs(t, c.name, err, c.expected)
		assert.Equal(t, c.name, e.Framing, c.framing)
	}
}

func TestICRCIsVerifiedForUnknownOpcode(t *testing.T) {
	e := newEnvelopes()["IPv6"]
	b := packSendFrame(t, e, 8)
	b[e.Size()] = 0xa4
	e.newTestFlow().PutICRC(b[e.Size():], 0)
	crcs, err := new(Frame).Parse(hw.Ethernet, b)
	assertErrorIs(t, "Parse", err, ErrOpcode)
	assert.Equal(t, "CRCs", crcs, CRCs{ICRC: CRCGood})
}

func TestPutRejectsInvalidFrames(t *testing.T) {
	mixed, local := newEnvelopes()["IPv4"], newEnvelopes()["local"]
	mixed.GRH.SGID = parseGID("fd00::1")
	for i, c := range []struct {
		frame    Frame
		expected error
	}{
		{Frame{}, ErrFraming},
		{Frame{Envelope: mixed}, ErrFamily},
		{Frame{Envelope: local, Header: Header{Opcode: UD | SendMiddle}}, ErrOpcode},
		{Frame{Envelope: local, Header: Header{Opcode: Acknowledge}, Payload: generatePayload(4)}, ErrLength},
		{Frame{Envelope: local, Payload: generatePayload(MaxPayloadSize + 1)}, ErrLength},
	} {
		_, err := c.frame.Put(make([]byte, MaxFrameSize))
		assertErrorIs(t, fmt.Sprint("frame ", i), err, c.expected)
	}
}

func TestVLANZeroDiffersFromUntagged(t *testing.T) {
	for vlan, expected := range map[VLAN]string{
		{}:             "8915",
		{Tagged: true}: "8100 0000 8915",
		{Tagged: true, Priority: 5, DropEligible: true, ID: 0x123}: "8100 b123 8915",
	} {
		e := newEnvelopes()["RoCEv1"]
		e.Ethernet.VLAN = vlan
		b := packSendFrame(t, e, 0)
		assertBytesEqual(t, "after the MACs", b[12:e.Ethernet.Size()], decodeHex(t, expected))
		assert.Equal(t, "parsed", mustParse(t, hw.Ethernet, b).Ethernet.VLAN, vlan)
	}
}

func TestLinkLayerSelectsParser(t *testing.T) {
	// This destination MAC is also a valid start of an LRH.
	e := newEnvelopes()["RoCEv1"]
	e.Ethernet.Dst = hw.MAC{0x00, 0x02, 0xc9, 0, 0, 0x08}
	b := packSendFrame(t, e, 0)
	f := mustParse(t, hw.InfiniBand, packSendFrame(t, newEnvelopes()["local"], 0))

	crcs, err := f.Parse(hw.Ethernet, b)
	assertErrorIs(t, "as Ethernet", err, nil)
	assert.Equal(t, "CRCs", crcs, CRCs{ICRC: CRCGood})
	assert.Equal(t, "framing", f.Framing, RoCEv1)
	assert.Equal(t, "LRH", f.LRH, LRH{})

	crcs, _ = f.Parse(hw.InfiniBand, b)
	assert.Equal(t, "as InfiniBand", crcs, CRCs{CRCBad, CRCBad})
	_, err = f.Parse(0, b)
	assertErrorIs(t, "link layer 0", err, ErrFraming)
}

func TestPutAndParseDoNotAllocate(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		b, out, d := packSendFrame(t, e, 101), make([]byte, MaxFrameSize), newDatagram(e)
		allocs := testing.AllocsPerRun(10, func() {
			var f Frame
			_, _ = f.Parse(e.Framing.LinkLayer(), b)
			_, _ = f.Put(out)
			_, _ = d.Frame()
			f.newFlow(b).RecoverID(b[e.Size():], 0)
		})
		assert.Equal(t, "allocations", allocs, 0)
	})
}

func FuzzFrame(f *testing.F) {
	for _, e := range newEnvelopes() {
		f.Add(e.Framing == InfiniBand, packSendFrame(f, e, 5))
	}
	f.Fuzz(func(t *testing.T, native bool, b []byte) {
		link := hw.Ethernet
		if native {
			link = hw.InfiniBand
		}
		var frame Frame
		if _, err := frame.Parse(link, b); err != nil {
			return
		}
		packed := packFrame(t, &frame)
		again := mustParse(t, link, packed)
		assert.Equal(t, "header", again.Header, frame.Header)
		assertBytesEqual(t, "payload", again.Payload, frame.Payload)

		// The envelope round-trips exactly, except for checksums.
		size := frame.Envelope.Size()
		expected := bytes.Clone(b[:size])
		if frame.Framing == RoCEv2 {
			copy(expected[size-2:], packed[size-2:])
		}
		if frame.IsIPv4() {
			copy(expected[size-18:size-16], packed[size-18:])
		}
		assertBytesEqual(t, "envelope", packed[:size], expected)
	})
}
