package sock

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// An ExtendedError is an entry of a socket's error queue: see IP_RECVERR in ip(7).
type ExtendedError struct {
	Errno unix.Errno
	// Offender is the source of the ICMP message. It is invalid for a local error.
	Offender netip.Addr
	// Info is the MTU if Errno is EMSGSIZE.
	Info uint32
}

// ParseExtendedError finds the error among the control messages of an error queue entry.
func ParseExtendedError(control Control) (e ExtendedError, ok bool) {
	const (
		ipv4Error ControlType = unix.SOL_IP<<16 | unix.IP_RECVERR
		ipv6Error ControlType = unix.SOL_IPV6<<16 | unix.IPV6_RECVERR

		origin, info, offender = 4, 8, 16 // offsets in struct sock_extended_err, and its size
	)
	for kind, data, rest := control.Next(); kind != 0; kind, data, rest = rest.Next() {
		if kind != ipv4Error && kind != ipv6Error || len(data) < offender {
			continue
		}
		e = ExtendedError{Errno: unix.Errno(native.Uint32(data)), Info: native.Uint32(data[info:])}
		if data[origin] == unix.SO_EE_ORIGIN_ICMP || data[origin] == unix.SO_EE_ORIGIN_ICMP6 {
			var addr Addr
			copy(addr[:], data[offender:])
			e.Offender = addr.AddrPort().Addr()
		}
		return e, true
	}
	return e, false
}
