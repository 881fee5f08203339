package wire

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestGRHAreaMatchesReceivedHeader(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		if !e.Global {
			return
		}
		b, area := packSendFrame(t, e, 8), generatePayload(hw.GRHSize)
		f := mustParse(t, e.Framing.LinkLayer(), b)
		f.PutGRHArea(area, f.PacketSize())
		expected := b[e.linkSize():][:hw.GRHSize]
		if e.IsIPv4() {
			expected = append(make([]byte, 20), expected[:IPv4Size]...)
		}
		assertBytesEqual(t, "area", area, expected)

		grh, err := ParseGRHArea(area)
		assertErrorIs(t, "ParseGRHArea", err, nil)
		assert.Equal(t, "GRH", grh, f.GRH)
		assert.Equal(t, "RoCEv2", grh.NextHeader() == NextHeaderUDP, e.Framing == RoCEv2)
	})
}

func TestIPv4ChecksumDisambiguatesGRHArea(t *testing.T) {
	v4, v6, area := newEnvelopes()["IPv4"], newEnvelopes()["IPv6"], make([]byte, hw.GRHSize)
	v6.GRH.SGID[12] = ipv4NoOptions // at byte 20
	for _, e := range []Envelope{v4, v6} {
		e.PutGRHArea(area, 32)
		area[0] = 0x60 // undefined for IPv4
		grh, err := ParseGRHArea(area)
		assertErrorIs(t, "ParseGRHArea", err, nil)
		assert.Equal(t, "source", grh.SGID, e.GRH.SGID)
	}
	v4.PutGRHArea(area, 32)
	clear(area[ipv4AreaOffset+10:][:2])
	grh, err := ParseGRHArea(area)
	assertErrorIs(t, "no checksum", err, nil)
	assert.Equal(t, "source", grh.SGID, v4.GRH.SGID)
	_, err = ParseGRHArea(make([]byte, hw.GRHSize))
	assertErrorIs(t, "zeros", err, ErrVersion)
	_, err = ParseGRHArea(area[:hw.GRHSize-1])
	assertErrorIs(t, "short", err, ErrTruncated)
}

func FuzzGRHArea(f *testing.F) {
	for _, e := range newEnvelopes() {
		area := make([]byte, hw.GRHSize)
		e.PutGRHArea(area, 32)
		f.Add(area)
	}
	f.Fuzz(func(t *testing.T, area []byte) {
		grh, err := ParseGRHArea(area)
		if err != nil {
			return
		}
		// Both a GRH and an IPv4 header end with the destination address.
		assertBytesEqual(t, "destination", grh.DGID[12:], area[hw.GRHSize-4:hw.GRHSize])
	})
}
