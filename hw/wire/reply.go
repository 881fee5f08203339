package wire

import (
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// ecnMask selects the ECN bits of an IP traffic class.
const ecnMask = 3

// ReplyPath returns the path from port to the sender of a received datagram. c is the
// receive completion and area is the start of its buffer. Address the reply to c.SrcQPN.
// The source GID of the path is the datagram's destination GID or, if that is multicast,
// the first GID of port that matches the sender's IP version and scope.
func ReplyPath(port *hw.PortInfo, c *hw.Completion, area []byte) (hw.Path, error) {
	path := hw.Path{DLID: c.SLID, SL: c.SL}
	switch {
	case c.Status != hw.Success || c.Op != hw.OpRecv || c.Len < hw.GRHSize:
		return hw.Path{}, fmt.Errorf("%w: completion has status %v, opcode %v and length %d, expected a successful UD receive of at least %d bytes",
			hw.ErrInvalid, c.Status.Name(), c.Op, c.Len, hw.GRHSize)
	case !c.GRH() && port.LinkLayer == hw.Ethernet:
		return hw.Path{}, fmt.Errorf("%w: %w", hw.ErrInvalid, ErrNoGRH)
	case !c.GRH():
		return path, nil
	}
	grh, err := ParseGRHArea(area)
	if err != nil {
		return hw.Path{}, fmt.Errorf("%w: GRH area: %w", hw.ErrInvalid, err)
	}
	index := findSourceGIDIndex(filterGIDsByVersion(port, &grh), &grh)
	if index < 0 {
		return hw.Path{}, fmt.Errorf("%w: the port has no source GID for a reply to a datagram addressed to %v", hw.ErrInvalid, AddrOf(grh.DGID))
	}
	if grh.NextHeader() == NextHeaderUDP {
		grh.TrafficClass &^= ecnMask
	}
	path.Global, path.GIDIndex, path.DGID = true, uint8(index), grh.SGID
	path.HopLimit, path.TrafficClass, path.FlowLabel = hw.DefaultHopLimit, grh.TrafficClass, grh.FlowLabel
	return path, nil
}

// filterGIDsByVersion returns a copy of port.GIDs in which the entries of the RoCE version
// that grh does not use are zero. An adapter lists each address once per version.
func filterGIDsByVersion(port *hw.PortInfo, grh *GRH) []hw.GID {
	gids := slices.Clone(port.GIDs)
	for i, typ := range port.GIDTypes {
		if (typ == hw.GIDRoCEv2) != (grh.NextHeader() == NextHeaderUDP) {
			gids[i] = hw.GID{}
		}
	}
	return gids
}

// findSourceGIDIndex returns the index in gids of the source GID for a reply to grh, or -1.
func findSourceGIDIndex(gids []hw.GID, grh *GRH) int {
	if !ibproto.IsMulticast(grh.DGID) {
		return slices.Index(gids, grh.DGID)
	}
	sender, fallback := AddrOf(grh.SGID), -1
	for i, gid := range gids {
		switch addr := AddrOf(gid); {
		case addr.IsUnspecified() || grh.NextHeader() == NextHeaderUDP && addr.Is4() != sender.Is4():
		case addr.IsLinkLocalUnicast() == sender.IsLinkLocalUnicast():
			return i
		case fallback < 0:
			fallback = i
		}
	}
	return fallback
}
