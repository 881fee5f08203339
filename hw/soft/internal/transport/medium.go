package transport

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Medium moves packets for a [Port]: it adds and strips their envelopes, and
// computes and verifies their ICRCs. It may drop, duplicate and reorder packets. Its
// methods are called with the HCA's lock held, and none of them blocks.
type Medium interface {
	Info() hw.PortInfo
	// PacketCapacity returns how many packets with an MTU of payload each can be in
	// flight to a port like this one without overflowing its receive buffer.
	PacketCapacity(hw.MTU) int
	// OwnsAddresses reports whether no other port receives this port's unicast packets.
	OwnsAddresses() bool

	// Register and Unregister change the port's tables, as those of [hw.Device] do.
	Register(hw.Entry) (index int, err error)
	Unregister(hw.Entry) error

	// Route returns a route to an address, and fills in the address's link-layer fields
	// if they are unset. It fails if the address cannot be used. A route needs no
	// release. It may later drop every packet, as when its source address is removed.
	Route(*format.Address) (Route, error)
	// Flush writes the ICRCs of the reserved packets and sends them.
	Flush()
	// SetErrorHandler sets the function that Flush, Receive and [Route.ReservePacket]
	// call for a packet that was not delivered. packet starts at the BTH and may be
	// truncated. handle neither sends nor retains packet.
	SetErrorHandler(handle func(err DeliveryError, packet []byte))

	// Receive calls deliver for a bounded number of packets that are addressed to this
	// port and have a valid ICRC, and reports whether it read anything. deliver may send.
	Receive(deliver func(*Packet)) bool
	// Sleep arranges for the HCA to be woken when Receive has work. It returns
	// false if Receive has work already.
	Sleep() bool

	// Join starts the delivery of a multicast group's packets, including those from this
	// port, and Leave stops it. Each group is joined at most once.
	Join(group hw.GID) error
	Leave(group hw.GID)

	// Close is called once, without the lock.
	Close()
}

// A Route leads to one port or one multicast group.
type Route interface {
	// ReservePacket returns the buffer of the next packet, size bytes from BTH to ICRC.
	// The caller fills all but the ICRC before it next calls the medium.
	ReservePacket(size int) []byte
	// CopyPayload copies payload to packet[offset:], after all other bytes of packet
	// have been written. A medium may compute the ICRC during the copy.
	CopyPayload(packet []byte, offset int, payload []byte)
}

// A Packet is a received packet. It is valid until deliver returns.
type Packet struct {
	// Envelope has at least the framing and the GRH, and for RoCEv2 the UDP
	// ports and the IPv4 ID.
	wire.Envelope
	// Bytes runs from the BTH to the ICRC.
	Bytes []byte
	// SLID is the DLID of a path back to the sender, or 0.
	SLID hw.LID
	// WeakICRC is set if the ICRC is valid only for an IPv4 ID that dpeng never
	// sends. Only 16 bits of such an ICRC detect corruption.
	WeakICRC bool
}
