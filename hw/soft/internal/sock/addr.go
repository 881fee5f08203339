package sock

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// An Addr is a sockaddr_in or sockaddr_in6, in the kernel's layout.
type Addr [unix.SizeofSockaddrInet6]byte

// AddrOf returns the socket address of ap. The kernel uses ifindex only for a scoped
// IPv6 address.
func AddrOf(ap netip.AddrPort, ifindex int) (a Addr) {
	binary.BigEndian.PutUint16(a[2:], ap.Port())
	if ap.Addr().Is4() {
		native.PutUint16(a[:], unix.AF_INET)
		*(*[4]byte)(a[4:]) = ap.Addr().As4()
		return a
	}
	native.PutUint16(a[:], unix.AF_INET6)
	*(*[16]byte)(a[8:]) = ap.Addr().As16()
	native.PutUint32(a[24:], uint32(ifindex))
	return a
}

// AddrPort returns the address and port, without a zone.
func (a *Addr) AddrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(a[2:])
	if native.Uint16(a[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(a[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(a[8:])), port)
}
