package netdev

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// RouteVersion returns a number that increases after the routing tables may have changed.
// It is safe for concurrent use.
func (h *Host) RouteVersion() uint64 { return h.routeVersion.Load() }

// A Route is the result of a lookup in the routing tables.
type Route struct {
	Found bool
	// Local is set if the destination is an address of this host.
	Local bool
	// Index is that of the output interface. It is 0 for a multipath route.
	Index int
	// PrefixLength is 0 for a default route.
	PrefixLength int
}

// LookupRoute is `ip route get fibmatch to from source oif index`. An invalid source and
// an index of 0 are omitted.
func (h *Host) LookupRoute(source, to netip.Addr, index int) Route {
	options := netlink.RouteGetOptions{SrcAddr: source.AsSlice(), OifIndex: index, FIBMatch: true}
	routes, err := h.routeNetlink.RouteGetWithOptions(to.AsSlice(), &options)
	if err != nil || len(routes) == 0 {
		return Route{}
	}
	route := Route{Found: true, Local: routes[0].Type == unix.RTN_LOCAL, Index: routes[0].LinkIndex}
	if routes[0].Dst != nil {
		route.PrefixLength, _ = routes[0].Dst.Mask.Size()
	}
	return route
}
