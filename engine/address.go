package engine

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/dpeng/dpeng/hw"
)

// lookupAddress resolves "host:port", IPv4 addresses first. An empty host means the
// unspecified address.
func lookupAddress(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w: expected HOST:PORT or [IPV6]:PORT", hw.ErrInvalid, err)
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("%w: port is %q, expected a number from 0 to 65535", hw.ErrInvalid, service)
	}
	if addr, err := netip.ParseAddr(cmp.Or(host, "::")); err == nil {
		return []netip.AddrPort{netip.AddrPortFrom(addr.Unmap(), uint16(port))}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	var v4, v6 []netip.AddrPort
	for _, addr := range addrs {
		if addr = addr.Unmap(); addr.Is4() {
			v4 = append(v4, netip.AddrPortFrom(addr, uint16(port)))
		} else {
			v6 = append(v6, netip.AddrPortFrom(addr, uint16(port)))
		}
	}
	return append(v4, v6...), err
}
