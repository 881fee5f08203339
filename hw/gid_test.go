package hw_test

import (
	"net/netip"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newRoCEPort returns a port that has each address as RoCEv1 and then as RoCEv2, as a
// ConnectX does.
func newRoCEPort(addrs ...string) hw.PortInfo {
	port := hw.PortInfo{LinkLayer: hw.Ethernet}
	for _, addr := range addrs {
		gid := netip.MustParseAddr(addr).As16()
		port.GIDs = append(port.GIDs, gid, gid)
		port.GIDTypes = append(port.GIDTypes, hw.GIDRoCEv1, hw.GIDRoCEv2)
	}
	return port
}

func TestChooseGID(t *testing.T) {
	port := newRoCEPort("fe80::1", "::", "169.254.0.1", "fd00::1", "10.0.0.1", "10.0.1.1", "fd00:1::1")
	for near, expected := range map[string]int{
		"":                9,
		"127.0.0.1":       9,
		"::1":             9,
		"10.0.0.200":      9,
		"10.0.1.200":      11,
		"::ffff:10.0.1.1": 11,
		"192.168.0.1":     9,
		"169.254.7.7":     5,
		"2001:db8::1":     7,
		"fd00:1::2":       13,
		"fe80::2%eth0":    1,
	} {
		addr, _ := netip.ParseAddr(near)
		assert.Equal(t, "GID near "+near, assert.Must(port.ChooseGID(addr))(t), expected)
	}

	peer := netip.MustParseAddr("10.0.0.2")
	assert.Equal(t, "without that family", assert.Must(newRoCEPort("fe80::1", "fd00::1").ChooseGID(peer))(t), 3)
	port.LinkLayer = hw.InfiniBand
	assert.Equal(t, "on InfiniBand", assert.Must(port.ChooseGID(peer))(t), 0)
	assert.Error(t, assert.Err(newRoCEPort("::").ChooseGID(peer)), hw.ErrUnreachable, "give its interface an IP address")
}
