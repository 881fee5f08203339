package mad_test

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const gidHex = "fe800000000000000102030405060708"

var (
	layouts = []mad.Layout{mad.Linux, mad.WindowsNative, mad.WindowsUmad}
	address = mad.Address{
		QPN: 0xabcdef, QKey: 0x80010000, PKeyIndex: 0x0102, PathBits: 3,
		DLID: 0x1234, SL: 5, Global: true, GIDIndex: 7, HopLimit: 64, TrafficClass: 0xa8, FlowLabel: 0x12345,
		DGID: hw.GID(decodeHex(gidHex)),
	}
)

func decodeHex(text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func encodeAddress(l mad.Layout, a mad.Address) []byte {
	b := bytes.Repeat([]byte{0xee}, l.Size())
	l.Put(b, a)
	return b
}

// Each layout uses the same byte order for the flow label when encoding and decoding.
func TestAddressLayouts(t *testing.T) {
	for l, text := range map[mad.Layout]string{
		mad.Linux:         "00abcdef 80010000 1234 05 03 01 07 40 a8" + gidHex + "00012345 0201 000000000000",
		mad.WindowsNative: "00abcdef 80010000 6a812345 0201 40 07" + gidHex + "0000 1234 05 03 06 01",
		mad.WindowsUmad:   "00abcdef 80010000 45230100 0201 40 07" + gidHex + "a800 1234 05 03 06 01",
	} {
		expected := address
		if l != mad.Linux {
			expected.StaticRate = 6
		}
		assert.Equal(t, "bytes", encodeAddress(l, expected), decodeHex(text))
		assert.Equal(t, "address", assert.Must(l.Parse(decodeHex(text)))(t), expected)
		assert.Error(t, assert.Err(l.Parse(decodeHex(text)[1:])), hw.ErrInvalid, "bytes")
	}
}

func TestGRHFieldsAreIgnoredUnlessGlobal(t *testing.T) {
	local := address
	local.Global = false
	expected := local
	expected.Path = hw.Path{DLID: local.DLID, SL: local.SL}
	for l, flag := range map[mad.Layout]int{mad.Linux: 12, mad.WindowsNative: 39, mad.WindowsUmad: 39} {
		assert.Equal(t, "bytes", encodeAddress(l, local), encodeAddress(l, expected))
		b := encodeAddress(l, address)
		b[flag] = 0
		assert.Equal(t, "address", assert.Must(l.Parse(b))(t), expected)
	}
	assert.Equal(t, "the two Windows layouts", encodeAddress(mad.WindowsNative, local), encodeAddress(mad.WindowsUmad, local))
}

// With an explicit layout, every flow label round-trips. Detection fails for exactly the
// flow labels that DetectWindowsLayout documents.
func TestDetectWindowsLayoutFailsOnlyForDocumentedFlowLabels(t *testing.T) {
	a := address
	for a.FlowLabel = 0x12300; a.FlowLabel <= 0x123ff; a.FlowLabel++ {
		native, umad := encodeAddress(mad.WindowsNative, a), encodeAddress(mad.WindowsUmad, a)
		assert.Equal(t, "umad-style", assert.Must(mad.WindowsUmad.Parse(umad))(t), a)
		assert.Equal(t, "native is detected", mad.DetectWindowsLayout(native), mad.WindowsNative)
		assert.Equal(t, "umad layout is detected as native", mad.DetectWindowsLayout(umad) == mad.WindowsNative, a.FlowLabel&0xf0 == 0x60)
	}
	assert.Error(t, assert.Err(mad.WindowsNative.Parse(encodeAddress(mad.WindowsUmad, address))), hw.ErrInvalid, "version 4")
}

func FuzzAddress(f *testing.F) {
	for _, l := range layouts {
		f.Add(encodeAddress(l, address))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		mad.DetectWindowsLayout(b)
		for _, l := range layouts {
			if a, err := l.Parse(b); err == nil {
				assert.Equal(t, "address after a round trip", assert.Must(l.Parse(encodeAddress(l, a)))(t), a)
			}
		}
	})
}
