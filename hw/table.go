package hw

import "net"

// An Entry is what a port's tables hold: a [GID], [PKey], [MAC] or [VLAN].
type Entry interface{ entry() }

// A PKey names a partition in its low 15 bits. Bit 15 marks a full member.
type PKey uint16

// A MAC is an Ethernet address.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText implements [encoding.TextMarshaler].
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// A VLAN is an 802.1Q VLAN ID.
type VLAN uint16

// Valid reports whether v is from 1 to 4094. The other two are reserved.
func (v VLAN) Valid() bool { return v >= 1 && v <= 4094 }

func (GID) entry()  {}
func (PKey) entry() {}
func (MAC) entry()  {}
func (VLAN) entry() {}
