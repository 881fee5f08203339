package checksum_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// Package hw/internal/format/integration compares the checksums with gopacket's.

func addIPoIBSeeds(f *testing.F) {
	const udp, tcp = "04d20009000d000068656c6c6f", "04d200090000000100000002501802000000000068656c6c6f"
	const addresses6 = "fe800000000000000000000000000001fe800000000000000000000000000002"
	for _, digits := range []string{
		"08000000" + "450000210001400040110000c0000201c0000202" + udp,
		"08000000" + "460000310001400040060000c0000201c000020294040000" + tcp + "ffff",
		"08000000" + "450000210001200040110000c0000201c0000202" + udp,
		"86dd0000" + "60000000000d1140" + addresses6 + udp,
		"86dd0000" + "6000000000190640" + addresses6 + tcp,
		"08060000" + tcp,
	} {
		payload := assert.Must(hex.DecodeString(digits))(f)
		f.Add(bytes.Clone(payload))
		checksum.FillIPoIB(payload, hw.FillIPCsum|hw.FillL4Csum)
		f.Add(payload)
	}
}

// computeReferenceSum returns the one's complement sum as RFC 1071 defines it.
func computeReferenceSum(parts ...[]byte) (sum int) {
	for _, part := range parts {
		for i, b := range part {
			sum += int(b) << (8 - i%2*8)
		}
	}
	return (sum-1)%0xffff + 1
}

func FuzzVerifyIPoIB(f *testing.F) {
	addIPoIBSeeds(f)
	f.Fuzz(func(t *testing.T, payload []byte) {
		before := bytes.Clone(payload)
		c := checksum.VerifyIPoIB(payload)
		assert.Equal(t, "the payload", payload, before)
		if !c.IPv4 && !c.IPv6 {
			assert.Equal(t, "result for a non-IP payload", c, checksum.Result{})
			return
		}
		ip, be := payload[checksum.IPoIBSize:], binary.BigEndian
		var addresses, segment []byte
		if c.IPv4 {
			size := int(ip[0]&0xf) * 4
			addresses, segment = ip[12:20], ip[size:be.Uint16(ip[2:])]
			assert.Equal(t, "IPGood", c.IPGood, computeReferenceSum(ip[:size]) == 0xffff)
			if options := ip[wire.IPv4Size:size]; bytes.IndexByte(options, 131) >= 0 || bytes.IndexByte(options, 137) >= 0 {
				return // A possible source route; TestPseudoHeaderUsesFinalSourceRouteAddress covers those.
			}
		} else {
			addresses, segment = ip[8:40], ip[40:][:be.Uint16(ip[4:])]
		}
		var expected int
		switch {
		case c.TCP:
			expected = computeReferenceSum(addresses, []byte{0, 6}, be.AppendUint16(nil, uint16(len(segment))), segment)
		case c.UDP && be.Uint16(segment[6:]) != 0:
			expected = computeReferenceSum(addresses, []byte{0, 17}, segment[4:6], segment[:be.Uint16(segment[4:])])
		case c.UDP && c.IPv4:
			expected = 0xffff
		}
		assert.Equal(t, "Sum", int(c.Sum), expected)
	})
}

func FuzzFillIPoIB(f *testing.F) {
	addIPoIBSeeds(f)
	f.Fuzz(func(t *testing.T, payload []byte) {
		expected, filled := checksum.VerifyIPoIB(payload), bytes.Clone(payload)
		var writableByteCount int
		if expected.IPv4 {
			expected.IPGood, writableByteCount = true, 2
		}
		if expected.TCP || expected.UDP {
			expected.Sum, writableByteCount = 0xffff, writableByteCount+2
		}
		checksum.FillIPoIB(filled, hw.FillIPCsum|hw.FillL4Csum)
		assert.Equal(t, "result after FillIPoIB", checksum.VerifyIPoIB(filled), expected)
		for i := range filled {
			if filled[i] != payload[i] {
				writableByteCount--
			}
		}
		assert.Equal(t, "wrote more than the checksums", writableByteCount < 0, false)
	})
}

func TestPseudoHeaderUsesFinalSourceRouteAddress(t *testing.T) {
	const from, hop, final = "c0000201", "c6336407", "cb007109"
	computeChecksum := func(to, options string) []byte {
		words := 5 + len(options)/8
		payload := assert.Must(hex.DecodeString(fmt.Sprintf("080000004%x00%04x000140004011ffff%s%s%s04d20009000d000068656c6c6f", words, 4*words+13, from, to, options)))(t)
		checksum.FillIPoIB(payload, hw.FillIPCsum|hw.FillL4Csum)
		assert.Equal(t, "verified", checksum.VerifyIPoIB(payload).L4Good(), true)
		return payload[len(payload)-7:][:2]
	}
	expected := computeChecksum(final, "")
	assert.Equal(t, "a loose route", computeChecksum(hop, "01830704"+final), expected)
	assert.Equal(t, "a strict route, after another option", computeChecksum(hop, "94040000"+"01890b08"+from+final), expected)
	assert.Equal(t, "an exhausted route", computeChecksum(final, "01830708"+hop), expected)
	assert.Equal(t, "a recorded route", computeChecksum(final, "01070704"+hop), expected)
}
