package wire

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"testing"

	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// getVariantMask returns a mask of the bits that the ICRC hashes as ones, from the first
// covered header to the end of the BTH.
func getVariantMask(t *testing.T, e Envelope) []byte {
	t.Helper()
	const grh, udp, bth = "0fffffff 000000ff", "000000000000ffff", "00000000 ff000000 00000000"
	addresses := fmt.Sprintf("%064d", 0)
	switch {
	case !e.Global:
		return decodeHex(t, "f000000000000000"+bth)
	case e.IsIPv4():
		return decodeHex(t, "00ff0000 00000000 ff00ffff 00000000 00000000"+udp+bth)
	case e.Framing == RoCEv2:
		return decodeHex(t, grh+addresses+udp+bth)
	default:
		return decodeHex(t, grh+addresses+bth)
	}
}

// computeReferenceICRC follows the specification: copy, mask and hash. b ends before the ICRC.
func computeReferenceICRC(t *testing.T, e Envelope, b []byte) uint32 {
	t.Helper()
	mask := getVariantMask(t, e)
	b = bytes.Clone(b[e.Size()+BTHSize-len(mask):])
	for i, m := range mask {
		b[i] |= m
	}
	if e.Global {
		b = append(bytes.Repeat([]byte{0xff}, LRHSize), b...)
	}
	return crc32.ChecksumIEEE(b)
}

func TestICRCMatchesReference(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		for n := 0; n <= MaxPayloadSize; n += 1 + n/64 {
			b, end := packSendFrame(t, e, n), e.Size()+SendOnly.PacketSize(n)-ICRCSize
			assert.Equal(t, fmt.Sprint(n, " bytes"), le.Uint32(b[end:]), computeReferenceICRC(t, e, b[:end]))
		}
	})
}

func TestCopyAndPutICRCMatchesReference(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		for n := 0; n <= MaxPayloadSize; n += 1 + n/64 {
			expected := packSendFrame(t, e, n)[:e.Size()+SendOnly.PacketSize(n)]
			le.PutUint32(expected[len(expected)-ICRCSize:], computeReferenceICRC(t, e, expected[:len(expected)-ICRCSize]))
			expected = expected[e.Size():]
			// The first headerSize bytes of the payload act as extension headers.
			for _, headerSize := range []int{0, min(4, n), min(20, n)} {
				actual, start := bytes.Clone(expected), BTHSize+headerSize
				clear(actual[start : BTHSize+n])
				clear(actual[len(actual)-ICRCSize:])
				e.newTestFlow().CopyAndPutICRC(actual, start, expected[start:BTHSize+n], e.ID)
				assert.Equal(t, fmt.Sprint(n, " bytes match, with extension header size ", headerSize), bytes.Equal(actual, expected), true)
			}
		}
	})
}

func TestICRCCoversExactlyInvariantBits(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		b, mask := packSendFrame(t, e, 5), getVariantMask(t, e)
		start := e.Size() + BTHSize - len(mask)
		mask = append(mask, make([]byte, SendOnly.PacketSize(5)-BTHSize)...)
		for i := range 8 * len(mask) {
			flipped, m := bytes.Clone(b), byte(1)<<(i%8)
			flipped[start+i/8] ^= m
			crcs, _ := new(Frame).Parse(e.Framing.LinkLayer(), flipped)
			assert.Equal(t, fmt.Sprintf("ICRC good after byte %d ^= %#x", i/8, m), crcs.ICRC == CRCGood, mask[i/8]&m != 0)
			assert.Equal(t, "VCRC good", crcs.VCRC == CRCGood, false)
		}
	})
}

func TestRecoverIDAtAnyLength(t *testing.T) {
	e, data := newEnvelopes()["IPv4"], generatePayload(9000)
	flow := e.newTestFlow()
	for n := MinPacketSize; n <= len(data); n += 1 + n/300 {
		packet, expected := data[:n], uint16(n*40503)
		flow.PutICRC(packet, expected)
		assert.Equal(t, "VerifyICRC with another ID", flow.VerifyICRC(packet, expected+1), false)
		for _, guess := range []uint16{expected, 0, ^expected} {
			id, ok := flow.RecoverID(packet, guess)
			assert.Equal(t, fmt.Sprint("ID at length ", n), id, expected)
			assert.Equal(t, "ok", ok, true)
		}
	}
}

func TestRecoverIDRejectsBitFlips(t *testing.T) {
	for _, name := range []string{"IPv4", "IPv6"} {
		e := newEnvelopes()[name]
		packet := packSendFrame(t, e, 64)[e.Size():]
		for i := 8 * BTHSize; i < 8*len(packet); i++ {
			flipped := bytes.Clone(packet)
			flipped[i/8] ^= 1 << (i % 8)
			_, ok := e.newTestFlow().RecoverID(flipped, 0)
			assert.Equal(t, fmt.Sprint(name, " accepted with flipped bit ", i), ok, false)
		}
		_, ok := e.newTestFlow().RecoverID(packet[:MinPacketSize-1], 0)
		assert.Equal(t, "packet below MinPacketSize accepted", ok || e.newTestFlow().VerifyICRC(nil, 0), false)
	}
}

func FuzzRecoverID(f *testing.F) {
	e := newEnvelopes()["IPv4"]
	f.Add(packSendFrame(f, e, 8)[e.Size():], uint16(0))
	f.Fuzz(func(t *testing.T, packet []byte, guess uint16) {
		id, ok := e.newTestFlow().RecoverID(packet, guess)
		if !ok {
			id = guess
		}
		assert.Equal(t, "VerifyICRC with the recovered ID", e.newTestFlow().VerifyICRC(packet, id), ok)
	})
}

func BenchmarkICRC(b *testing.B) {
	e := newEnvelopes()["IPv4"]
	flow := e.newTestFlow()
	for _, n := range []int{0, 64, 1024, 4096} {
		packet := packSendFrame(b, e, n)[e.Size():]
		for _, guess := range []uint16{e.ID, 0} {
			b.Run(fmt.Sprintf("payload=%d/guessed=%t", n, guess == e.ID), func(b *testing.B) {
				for b.Loop() {
					flow.RecoverID(packet, guess)
				}
			})
		}
	}
}

// newTestFlow returns the ICRC flow of e, which must be valid.
func (e *Envelope) newTestFlow() icrc.Flow {
	var b [MaxEnvelopeSize]byte
	if _, err := e.Put(b[:], 0); err != nil {
		panic(err)
	}
	return e.newFlow(b[:])
}
