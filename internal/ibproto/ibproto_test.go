package ibproto

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/dpeng/dpeng/internal/testutil/assert"

	"github.com/dpeng/dpeng/hw"
)

func parseGID(s string) hw.GID { return netip.MustParseAddr(s).As16() }

func TestPSNArithmeticWrapsAround(t *testing.T) {
	for _, c := range []struct {
		from, to hw.PSN
		n        int
	}{{5, 5, 0}, {0xffffff, 0, 1}, {1, 0xfffffe, -3}, {0xc00000, 0x3fffff, 1<<23 - 1}, {0, 0x800000, -1 << 23}} {
		assert.Equal(t, "AddPSN", AddPSN(c.from, c.n), c.to)
		assert.Equal(t, "SubPSN", SubPSN(c.to, c.from), c.n)
	}
}

func TestPacketCountIsAtLeastOne(t *testing.T) {
	for n, expected := range map[int]int{0: 1, 1: 1, 1024: 1, 1025: 2, 1 << 31: 1 << 21} {
		assert.Equal(t, fmt.Sprint(n, " bytes"), PacketCount(n, 1024), expected)
	}
}

func TestPKeysMatch(t *testing.T) {
	for keys, expected := range map[[2]uint16]bool{
		{0xffff, 0xffff}: true, {0xffff, 0x7fff}: true, {0x7fff, 0x7fff}: false,
		{0x8001, 0x8002}: false, {0x8000, 0x8000}: false,
	} {
		assert.Equal(t, fmt.Sprintf("%x", keys), PKeysMatch(keys[0], keys[1]), expected)
		assert.Equal(t, fmt.Sprintf("%x reversed", keys), PKeysMatch(keys[1], keys[0]), expected)
	}
}

func TestMACOfMapsOnlyLinkLocalAndMulticastGIDs(t *testing.T) {
	mac := hw.MAC{0x00, 0x02, 0xc9, 0x0a, 0x0b, 0x0c}
	assert.Equal(t, "GID of a MAC", LinkLocalGID(mac), parseGID("fe80::202:c9ff:fe0a:b0c"))
	for text, expected := range map[string]hw.MAC{
		"fe80::202:c9ff:fe0a:b0c":     mac,
		"fe80::202:c900:640a:b0c":     mac, // on VLAN 100
		"ff12:401b:ffff::102:304":     {0x33, 0x33, 1, 2, 3, 4},
		"239.129.2.3":                 {0x01, 0x00, 0x5e, 1, 2, 3},
		"fe80::202:c912:340a:b0c":     {}, // link-local, but not derived from a MAC address
		"fe80:0:0:1:202:c9ff:fe0a:bc": {},
		"fd00::202:c9ff:fe0a:b0c":     {},
		"10.0.0.1":                    {},
		"169.254.0.1":                 {},
		"::":                          {},
	} {
		actual, ok := MACOf(parseGID(text))
		assert.Equal(t, text, actual, expected)
		assert.Equal(t, text+" maps", ok, expected != hw.MAC{})
	}
}

func TestRNRTimers(t *testing.T) {
	for code, micros := range map[RNRTimer]int{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 16: 2560, 31: 491520} {
		delay := time.Duration(micros) * time.Microsecond
		assert.Equal(t, "delay", code.Delay(), delay)
		assert.Equal(t, "code", EncodeRNRTimer(delay), code)
		assert.Equal(t, "code rounded up", EncodeRNRTimer(delay-1), code)
	}
}
