package harness

import (
	"net/netip"
	"strings"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// A test should report an unreachable peer promptly, so its RC QPs do not use the
// library's default timeout. They fail after 8 attempts of 500 ms, or about 4 s.
const (
	ACKTimeout = 500 * time.Millisecond
	RetryCount = 7
)

// NewQPAttr is [hw.NewQPAttr] with the ACK timeout and retry count of the test
// commands. forceGRH enables global route headers even if the path needs none.
func NewQPAttr(local, remote hw.Endpoint, forceGRH bool) hw.QPAttr {
	attr := hw.NewQPAttr(local, remote)
	attr.Timeout, attr.Retries = ACKTimeout, RetryCount
	attr.Path.Global = attr.Path.Global || forceGRH
	return attr
}

// ChooseGID validates and returns *requested. If requested is nil, it returns the
// index of the GID nearest to host, the local address of the control channel.
func ChooseGID(portNumber int, port hw.PortInfo, requested *int, host netip.Addr) (int, error) {
	if requested == nil {
		return port.ChooseGID(host)
	}
	if i := *requested; i < 0 || i >= len(port.GIDs) || port.GIDs[i] == (hw.GID{}) {
		return 0, InputErrorf("port %d has no GID index %d: \"dpeng devices -v\" lists its GIDs", portNumber, i)
	}
	return *requested, nil
}

// DeriveChildDevice returns the name of a device that a child process can open while
// its parent has device open, and from which it can reach the parent.
func DeriveChildDevice(device string) (string, error) {
	ports := strings.Split(device, ",")
	for i, port := range ports {
		switch kind, address, _ := strings.Cut(port, ":"); {
		case kind == "eth":
			return "", InputErrorf("two processes cannot share %s: start the peer on another host or interface (bench --listen, soak --peers)", port)
		case kind == "udp" && address != "": // Without an address, udp selects a free one.
			ports[i] = "udp:" + withEphemeralPort(address)
		}
	}
	return strings.Join(ports, ","), nil
}

// withEphemeralPort sets the port of ADDR[:PORT] or IFACE[:PORT] to 0.
func withEphemeralPort(address string) string {
	if addr, err := netip.ParseAddr(address); err == nil {
		return netip.AddrPortFrom(addr, 0).String()
	}
	if colon := strings.LastIndexByte(address, ':'); colon > strings.LastIndexByte(address, ']') {
		address = address[:colon]
	}
	return address + ":0"
}
