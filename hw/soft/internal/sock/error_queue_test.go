package sock

import (
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func FuzzParseExtendedError(f *testing.F) {
	entry := make([]byte, 16)
	native.PutUint32(entry, uint32(unix.ECONNREFUSED))
	entry[4] = unix.SO_EE_ORIGIN_ICMP
	offender := AddrOf(netip.MustParseAddrPort("127.0.0.2:0"), 0)
	f.Add(slices.Concat(entry, offender[:unix.SizeofSockaddrInet4]))
	f.Add(entry[:15])
	f.Fuzz(func(t *testing.T, data []byte) {
		ParseExtendedError(data) // Arbitrary control data must not cause a panic.
		e, ok := ParseExtendedError(Control(nil).Append(unix.SOL_IP<<16|unix.IP_TTL, data).Append(unix.SOL_IP<<16|unix.IP_RECVERR, data))
		assert.Equal(t, "parsed", ok, len(data) >= 16)
		if ok {
			isICMP := data[4] == unix.SO_EE_ORIGIN_ICMP || data[4] == unix.SO_EE_ORIGIN_ICMP6
			assert.Equal(t, "errno and offender", []any{uint32(e.Errno), e.Offender.IsValid()}, []any{native.Uint32(data), isICMP})
		}
	})
}
