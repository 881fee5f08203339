package hw

import (
	"fmt"
	"net/netip"
	"slices"
)

// PortInfo is the state of one port.
type PortInfo struct {
	State     PortState
	LinkLayer LinkLayer
	MTU       MTU // the active MTU
	LID       LID

	// The address tables. An entry keeps its index, so a table can have free slots, which
	// are zero.
	GIDs     []GID
	GIDTypes []GIDType // parallel to GIDs, on a kernel device
	PKeys    []uint16
	MACs     []MAC  // of an eth port; its own comes first
	VLANs    []VLAN // of an eth port
}

// Clone returns a copy of p that has tables of its own.
func (p PortInfo) Clone() PortInfo {
	p.GIDs, p.GIDTypes, p.PKeys = slices.Clone(p.GIDs), slices.Clone(p.GIDTypes), slices.Clone(p.PKeys)
	p.MACs, p.VLANs = slices.Clone(p.MACs), slices.Clone(p.VLANs)
	return p
}

// PortState is a port's logical state, numbered as in PortInfo attributes.
type PortState uint8

// The port states.
const (
	PortDown PortState = 1 + iota
	PortInit
	PortArmed
	PortActive
)

func (s PortState) String() string { return enumName(s, "", "down", "init", "armed", "active") }

// LinkLayer is the kind of network behind a port.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = 1 + iota
	Ethernet
)

func (l LinkLayer) String() string { return enumName(l, "", "InfiniBand", "Ethernet") }

// MTU is the largest payload of one packet in bytes: 256, 512, 1024, 2048 or 4096.
type MTU int

// Valid reports whether m is one of the five sizes.
func (m MTU) Valid() bool { return m >= 256 && m <= 4096 && m&(m-1) == 0 }

// A LID addresses a port within an InfiniBand subnet.
//
// RoCE has no LIDs, and other stacks report 0 and ignore a path's. So a udp port
// reports its UDP port here. As a DLID, that also says that the peer is dpeng.
type LID uint16

// A GID addresses a port globally. Its text form is that of an IPv6 address.
type GID [16]byte

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText implements [encoding.TextMarshaler].
func (g GID) MarshalText() ([]byte, error) { return netip.AddrFrom16(g).MarshalText() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err != nil {
		return fmt.Errorf("%w: GID: %w", ErrInvalid, err)
	}
	*g = addr.As16()
	return nil
}

// GRHSize is the number of bytes that every UD receive reserves before the payload for a
// global route header. It is included in the completion's length.
const GRHSize = 40

// DefaultHopLimit replaces a zero [Path].HopLimit on Ethernet.
const DefaultHopLimit = 64

// A Path leads from a local port to a remote one.
type Path struct {
	DLID LID
	SL   uint8 // service level, 0 to 15

	// Global adds a global route header, made from the fields below.
	Global       bool
	GIDIndex     uint8 // of the source GID in the local port's table
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32 // 20 bits
	DGID         GID
}

// An AH is an address handle: a checked path for UD sends.
type AH interface {
	// Query returns the local port and the handle's path.
	Query() (port int, path Path)
	// Modify replaces the handle's path, or resolves the same path again. The port does not
	// change. A concurrent post uses either the old or the new path. A failed call changes
	// nothing.
	Modify(Path) error
	// Close releases the handle. Requests already posted are not affected.
	Close() error
}

// enumName returns the name at index v, or the number if there is none.
func enumName[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%T(%d)", v, uint8(v))
}
