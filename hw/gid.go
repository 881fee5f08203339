package hw

import (
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
)

// AnyGID as a GID index stands for the one that [PortInfo.ChooseGID] picks.
const AnyGID = -1

// GIDType tells how the packets from a GID are framed.
type GIDType uint8

// The types of GID, numbered as in libibverbs.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

func (t GIDType) String() string { return enumName(t, "InfiniBand", "RoCEv1", "RoCEv2") }

// ChooseGID returns the index of the best source GID for the IP address near, which may be
// the peer's, one of the port's own, or zero. It prefers, in this order: near itself, its
// address family, its scope (link-local or routable), RoCEv2 to RoCEv1, the longest common
// prefix, IPv4, and the lower index.
func (p PortInfo) ChooseGID(near netip.Addr) (int, error) {
	near = near.Unmap().WithZone("")
	best, bestRank := -1, []int(nil)
	for i, gid := range p.GIDs {
		if gid == (GID{}) {
			continue
		}
		if p.LinkLayer == InfiniBand || p.GIDTypes == nil && !near.IsValid() {
			return i, nil // These tables start with the port's own.
		}
		if rank := p.rankGID(i, near); slices.Compare(rank, bestRank) > 0 {
			best, bestRank = i, rank
		}
	}
	if best < 0 {
		return 0, fmt.Errorf("%w: the port has no usable GID: give its interface an IP address in this network namespace", ErrUnreachable)
	}
	return best, nil
}

func (p PortInfo) rankGID(i int, near netip.Addr) []int {
	addr := netip.AddrFrom16(p.GIDs[i]).Unmap()
	isSpecific := near.IsValid() && !near.IsLoopback() && !near.IsUnspecified()
	prefix := 0
	if isSpecific {
		prefix = commonPrefix(p.GIDs[i], near.As16())
	}
	return []int{
		boolToInt(addr == near),
		boolToInt(isSpecific && addr.Is4() == near.Is4()),
		boolToInt(addr.IsLinkLocalUnicast() == near.IsLinkLocalUnicast()),
		boolToInt(p.GIDTypes != nil && p.GIDTypes[i] == GIDRoCEv2),
		prefix,
		boolToInt(addr.Is4()),
	}
}

func commonPrefix(a, b GID) (length int) {
	for i := range a {
		length += bits.LeadingZeros8(a[i] ^ b[i])
		if a[i] != b[i] {
			break
		}
	}
	return length
}

func boolToInt(value bool) int {
	if value {
		return 1
	}
	return 0
}
