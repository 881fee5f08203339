package netdev

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
)

// An Interface is a snapshot of a network interface.
type Interface struct {
	Index    int
	Name     string
	Up       bool // administratively up, and with a carrier
	Loopback bool
	Dummy    bool // discards what it is given to send
	Ethernet bool
	MTU      int
	MAC      hw.MAC
	// Addrs can be bound to. IPv4 comes first, then global IPv6, then link-local.
	Addrs []netip.Prefix
	// Tentative have not passed duplicate address detection.
	Tentative []netip.Addr

	// Deleted is set by [Host.Watch] if the interface no longer exists.
	Deleted bool
	// Generation is incremented by [Host.Watch] when another interface replaces this one.
	Generation int
}

// Has reports whether addr is an address of the interface. Loopback has every address in
// each of its IPv4 prefixes.
func (i *Interface) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(i.Addrs, func(p netip.Prefix) bool {
		return p.Addr() == addr || i.Loopback && addr.Is4() && p.Contains(addr)
	})
}

// InterfaceByName returns the interface with name, which may be an index as in an IPv6 zone.
func (h *Host) InterfaceByName(name string) (Interface, error) {
	link, err := h.netlink.LinkByName(name)
	if index, parseErr := strconv.Atoi(name); isNotFound(err) && parseErr == nil && index > 0 {
		link, err = h.netlink.LinkByIndex(index)
	}
	if isNotFound(err) || name == "" || errors.Is(err, unix.ERANGE) {
		return Interface{}, fmt.Errorf("%w: this host has no interface %q: see `ip link` for the names", hw.ErrNoDevice, name)
	}
	return h.readInterface(link, err)
}

// InterfaceByAddr returns the interface that has addr. A zone restricts the search.
func (h *Host) InterfaceByAddr(addr netip.Addr) (Interface, error) {
	iface, err := h.findCandidate(addr)
	switch bare := addr.WithZone(""); {
	case err != nil || iface.Has(bare):
		return iface, err
	case slices.Contains(iface.Tentative, bare):
		return iface, fmt.Errorf("%w: %v has not passed duplicate address detection on %s: bring the link up and wait, or add the address with nodad",
			unix.EADDRNOTAVAIL, addr, iface.Name)
	case iface.Loopback && !iface.Up && addr.IsLoopback():
		return iface, fmt.Errorf("%w: loopback is down: run `ip link set %s up`", hw.ErrNoDevice, iface.Name)
	default:
		return iface, fmt.Errorf("%w: %v is not an address of this host: name a local address, one of those in `ip address`", hw.ErrNoDevice, addr)
	}
}

// findCandidate returns the only interface that may have an address.
func (h *Host) findCandidate(addr netip.Addr) (Interface, error) {
	if addr.Zone() != "" {
		return h.InterfaceByName(addr.Zone())
	}
	all, err := h.listAddresses(nil)
	if err != nil {
		return Interface{}, err
	}
	index := 1 // Loopback has this index in every namespace.
	if i := slices.IndexFunc(all, func(a netlink.Addr) bool { return prefixOf(&a).Addr() == addr }); i >= 0 {
		index = all[i].LinkIndex
	}
	return h.readInterface(h.netlink.LinkByIndex(index))
}

func (h *Host) readInterface(link netlink.Link, err error) (Interface, error) {
	if err != nil {
		return Interface{}, fmt.Errorf("netlink: %w", err)
	}
	const running = unix.IFF_UP | unix.IFF_RUNNING
	attrs := link.Attrs()
	iface := Interface{
		Index: attrs.Index, Name: attrs.Name, MTU: attrs.MTU,
		Up:       attrs.RawFlags&running == running,
		Loopback: attrs.RawFlags&unix.IFF_LOOPBACK != 0,
		Dummy:    link.Type() == "dummy",
		Ethernet: attrs.EncapType == "ether",
	}
	copy(iface.MAC[:], attrs.HardwareAddr)

	addrs, err := h.listAddresses(link)
	for i := range addrs {
		if p := prefixOf(&addrs[i]); addrs[i].Flags&unix.IFA_F_TENTATIVE != 0 {
			iface.Tentative = append(iface.Tentative, p.Addr())
		} else {
			iface.Addrs = append(iface.Addrs, p)
		}
	}
	slices.SortStableFunc(iface.Addrs, func(a, b netip.Prefix) int { return cmp.Compare(AddrClass(a.Addr()), AddrClass(b.Addr())) })
	return iface, err
}

// AddrClass returns 0 for IPv4, 1 for global IPv6 and 2 for link-local IPv6.
func AddrClass(addr netip.Addr) int {
	switch {
	case addr.Is4():
		return 0
	case addr.IsLinkLocalUnicast():
		return 2
	default:
		return 1
	}
}

// listAddresses returns the addresses of link, or of every link if it is nil.
func (h *Host) listAddresses(link netlink.Link) ([]netlink.Addr, error) {
	return retryDump(func() ([]netlink.Addr, error) { return h.netlink.AddrList(link, netlink.FAMILY_ALL) })
}

func prefixOf(a *netlink.Addr) netip.Prefix {
	if a.IPNet == nil {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(a.IP)
	bits, _ := a.Mask.Size()
	return netip.PrefixFrom(addr.Unmap(), bits)
}

// LookupNeighbor returns the MAC that the kernel knows for an address on an interface.
func (h *Host) LookupNeighbor(index int, addr netip.Addr) (mac hw.MAC, known bool, err error) {
	const valid = unix.NUD_PERMANENT | unix.NUD_NOARP | unix.NUD_REACHABLE | unix.NUD_PROBE | unix.NUD_STALE | unix.NUD_DELAY
	family := netlink.FAMILY_V6
	if addr.Is4() {
		family = netlink.FAMILY_V4
	}
	neighbors, err := retryDump(func() ([]netlink.Neigh, error) { return h.netlink.NeighList(index, family) })
	for _, n := range neighbors {
		if n.IP.Equal(addr.AsSlice()) && n.State&valid != 0 && len(n.HardwareAddr) == len(mac) {
			return hw.MAC(n.HardwareAddr), true, nil
		}
	}
	return mac, false, err
}

// retryDump repeats a netlink dump that a concurrent change has interrupted.
func retryDump[T any](list func() ([]T, error)) (all []T, err error) {
	for range 16 {
		if all, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("netlink: %w", err)
	}
	return all, nil
}

func isNotFound(err error) bool {
	_, ok := errors.AsType[netlink.LinkNotFoundError](err)
	return ok
}
