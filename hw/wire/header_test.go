package wire

import (
	"bytes"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestHeaderLayout(t *testing.T) {
	const (
		bth  = "80 8001 40 111213 80 212223"
		deth = "31323334 00 414243"
		reth = "5152535455565758 61626364 71727374"
		aeth = "62 a1a2a3"
		imm  = "c1c2c3c4"
	)
	for op, expected := range map[Opcode]string{
		SendMiddle:         "01" + bth,
		UC | SendLastImm:   "23" + bth + imm,
		SendOnlyInvalidate: "17" + bth + imm,
		WriteOnlyImm:       "0b" + bth + reth + imm,
		ReadRequest:        "0c" + bth + reth,
		ReadResponseLast:   "0f" + bth + aeth,
		AtomicAcknowledge:  "12" + bth + aeth + "b1b2b3b4b5b6b7b8",
		CompareSwap:        "13" + bth + "5152535455565758 61626364 8182838485868788 9192939495969798",
		UD | SendOnlyImm:   "65" + bth + deth + imm,
		CNP:                "81" + bth + "00000000 00000000 00000000 00000000",
	} {
		h, b := newFullHeader(op), bytes.Repeat([]byte{0xaa}, MaxHeaderSize)
		n := h.Put(b, 0)
		assertBytesEqual(t, op.String(), b[:n], decodeHex(t, expected))
		assert.Equal(t, "unmodified bytes", bytes.Count(b[n:], []byte{0xaa}), len(b)-n)
	}
}

func TestParsePreservesAbsentFields(t *testing.T) {
	h := newFullHeader(0)
	_, err := h.Parse(decodeHex(t, "11 40 ffff 80 000001 00 000002  1f 000003  00000000"))
	assertErrorIs(t, "Parse", err, nil)

	expected := newFullHeader(Acknowledge)
	expected.Solicited, expected.Migrated, expected.AckRequest, expected.FECN, expected.BECN = false, true, false, true, false
	expected.PKey, expected.DestQPN, expected.PSN, expected.Syndrome, expected.MSN = 0xffff, 1, 2, ACK, 3
	assert.Equal(t, "header", h, expected)
}

func TestPutMasks24BitFields(t *testing.T) {
	h, b := Header{Opcode: Acknowledge, DestQPN: 0xff000001, PSN: 0xff000002, MSN: 0xff000003}, make([]byte, 16)
	h.Put(b, 0)
	assertBytesEqual(t, "header", b, decodeHex(t, "11000000 00000001 00000002 00000003"))
}

func TestParseRejectsMalformedPackets(t *testing.T) {
	const rest, icrc = "ffff 00000001 00000002", "00000000"
	for name, c := range map[string]struct {
		packet   []byte
		expected error
	}{
		"half a BTH":         {decodeHex(t, "0400 ffff 0000"), ErrTruncated},
		"no RETH":            {decodeHex(t, "0a00"+rest+icrc), ErrTruncated},
		"no ICRC":            {decodeHex(t, "0400"+rest), ErrLength},
		"pad but no payload": {decodeHex(t, "0410"+rest+icrc), ErrLength},
		"odd length":         {decodeHex(t, "0400"+rest+"01"+icrc), ErrLength},
		"ACK with payload":   {decodeHex(t, "1100"+rest+"1f000000 01020304"+icrc), ErrLength},
		"payload above 4096": {append(decodeHex(t, "0400"+rest+icrc), make([]byte, 4100)...), ErrLength},
		"version 1":          {decodeHex(t, "0401"+rest+icrc), ErrVersion},
		"UC read":            {decodeHex(t, "2c00"+rest+icrc), ErrOpcode},
	} {
		var h Header
		_, err := h.Parse(c.packet)
		assertErrorIs(t, name, err, c.expected)
		assert.Equal(t, name+": BTH is set", h.PSN == 2, len(c.packet) >= BTHSize)
	}
}

func FuzzHeader(f *testing.F) {
	for _, op := range listKnownOpcodes() {
		h, b := newFullHeader(op), make([]byte, op.PacketSize(0))
		h.Put(b, 0)
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var h, again Header
		payload, err := h.Parse(b)
		if err != nil {
			return
		}
		assert.Equal(t, "size", h.Opcode.PacketSize(len(payload)), len(b))
		packed := make([]byte, len(b))
		h.Put(packed, len(payload))
		_, err = again.Parse(packed)
		assertErrorIs(t, "Parse", err, nil)
		assert.Equal(t, "header", again, h)
	})
}

func BenchmarkHeader(b *testing.B) {
	h, packet := newFullHeader(WriteOnly), make([]byte, WriteOnly.PacketSize(64))
	b.Run("Put", func(b *testing.B) {
		for b.Loop() {
			h.Put(packet, 64)
		}
	})
	b.Run("Parse", func(b *testing.B) {
		h.Put(packet, 64)
		for b.Loop() {
			_, _ = h.Parse(packet)
		}
	})
}
