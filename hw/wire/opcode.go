package wire

import (
	"fmt"

	"github.com/dpeng/dpeng/internal/ibproto"
)

// An Opcode is the first byte of the BTH: a transport service ORed with an operation, as
// in UD | SendOnly.
type Opcode uint8

// The transport services. RC is zero, so an operation by itself is an RC opcode.
const (
	RC Opcode = 0x00
	UC Opcode = 0x20
	UD Opcode = 0x60
)

// The operations.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	ReadRequest
	ReadResponseFirst
	ReadResponseMiddle
	ReadResponseLast
	ReadResponseOnly
	Acknowledge
	AtomicAcknowledge
	CompareSwap
	FetchAdd
	_
	SendLastInvalidate
	SendOnlyInvalidate
)

// CNP is the complete opcode of a RoCEv2 congestion notification packet.
const CNP Opcode = 0x81

// Parts is a bit set of the extension headers and the payload that may follow a BTH.
type Parts uint16

// The parts of a packet, in wire order.
const (
	DETH Parts = 1 << iota
	RETH
	AtomicETH
	AETH
	AtomicAckETH
	Imm
	IETH
	cnpReserved
	Payload
)

// Has reports whether packets with opcode o contain any of parts.
func (o Opcode) Has(parts Parts) bool { return opcodes[o].parts&parts != 0 }

// HeaderSize returns the size in bytes of the BTH and its extension headers.
func (o Opcode) HeaderSize() int { return BTHSize + int(opcodes[o].extensionSize) }

// PacketSize returns the size from BTH to ICRC for a payload of payloadLen bytes, including padding.
func (o Opcode) PacketSize(payloadLen int) int {
	return o.HeaderSize() + payloadLen + ibproto.PadLen(payloadLen) + ICRCSize
}

// isKnown reports whether o is an RC, UC or UD opcode, or CNP.
func (o Opcode) isKnown() bool { return opcodes[o].parts != 0 }

// String returns the service and the operation, such as "RC send-only".
func (o Opcode) String() string {
	switch {
	case !o.isKnown():
		return fmt.Sprintf("opcode %#02x", uint8(o))
	case o == CNP:
		return "CNP"
	default:
		return opcodes[o].service.String() + " " + operations[o&^UD].name
	}
}
