package wire

import (
	"net/netip"

	"github.com/dpeng/dpeng/hw"
)

// GIDOf returns the RoCEv2 GID of addr. An IPv4 address maps to ::ffff:a.b.c.d.
func GIDOf(addr netip.Addr) hw.GID { return addr.As16() }

// AddrOf returns the IP address of the RoCEv2 GID g. ::ffff:a.b.c.d maps to an IPv4 address.
func AddrOf(g hw.GID) netip.Addr { return netip.AddrFrom16(g).Unmap() }

func isIPv4(g hw.GID) bool { return netip.AddrFrom16(g).Is4In6() }
