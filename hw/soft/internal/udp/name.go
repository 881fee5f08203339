package udp

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// minForeignPort is the lowest source port of other RoCE stacks. dpeng's ports are below
// it, so a receiver knows that it can reply to such a source port.
const minForeignPort = 0xc000

// A portName is a parsed device name. If neither addr nor iface is set, the port uses the
// first free loopback address.
type portName struct {
	addr  netip.Addr
	iface string
	port  uint16 // 0 for any
}

// parseName parses the text after "udp:".
func parseName(s string) (portName, error) {
	n, host := portName{port: wire.UDPPort}, s
	if _, err := netip.ParseAddr(s); err != nil {
		if i := strings.LastIndexByte(s, ':'); i > strings.LastIndexByte(s, ']') {
			port, err := strconv.ParseUint(s[i+1:], 10, 16)
			if err != nil || port >= minForeignPort {
				return n, fmt.Errorf("%w: UDP port %q: use one from 1 to %d, or 0 for any; other stacks use the higher ones as source ports",
					hw.ErrInvalid, s[i+1:], minForeignPort-1)
			}
			host, n.port = s[:i], uint16(port)
		}
	}
	addr, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(host, "["), "]"))
	switch n.addr = addr.Unmap(); {
	case err != nil && strings.ContainsAny(host, ":[]"):
		return n, fmt.Errorf("%w: %w: write udp:ADDR, udp:[ADDR]:PORT or udp:IFACE", hw.ErrInvalid, err)
	case err != nil:
		n.iface = host
	case n.addr.IsUnspecified() || n.addr.IsMulticast():
		return n, fmt.Errorf("%w: %v cannot be a GID: name one address of this host, or an interface for all of its own", hw.ErrInvalid, addr)
	}
	return n, nil
}
