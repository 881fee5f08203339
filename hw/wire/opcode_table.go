package wire

import "github.com/dpeng/dpeng/hw"

// operations holds the name and the RC layout of each operation.
var operations = [...]struct {
	name  string
	parts Parts
}{
	SendFirst:          {"send-first", Payload},
	SendMiddle:         {"send-middle", Payload},
	SendLast:           {"send-last", Payload},
	SendLastImm:        {"send-last-imm", Imm | Payload},
	SendOnly:           {"send-only", Payload},
	SendOnlyImm:        {"send-only-imm", Imm | Payload},
	WriteFirst:         {"write-first", RETH | Payload},
	WriteMiddle:        {"write-middle", Payload},
	WriteLast:          {"write-last", Payload},
	WriteLastImm:       {"write-last-imm", Imm | Payload},
	WriteOnly:          {"write-only", RETH | Payload},
	WriteOnlyImm:       {"write-only-imm", RETH | Imm | Payload},
	ReadRequest:        {"read-request", RETH},
	ReadResponseFirst:  {"read-response-first", AETH | Payload},
	ReadResponseMiddle: {"read-response-middle", Payload},
	ReadResponseLast:   {"read-response-last", AETH | Payload},
	ReadResponseOnly:   {"read-response-only", AETH | Payload},
	Acknowledge:        {"ack", AETH},
	AtomicAcknowledge:  {"atomic-ack", AETH | AtomicAckETH},
	CompareSwap:        {"compare-swap", AtomicETH},
	FetchAdd:           {"fetch-add", AtomicETH},
	SendLastInvalidate: {"send-last-invalidate", IETH | Payload},
	SendOnlyInvalidate: {"send-only-invalidate", IETH | Payload},
}

const cnpReservedSize = 16

// size returns the total size in bytes of the extension headers in p.
func (p Parts) size() (n uint8) {
	sizes := [...]uint8{DETHSize, RETHSize, AtomicETHSize, AETHSize, AtomicAckETHSize, ImmSize, IETHSize, cnpReservedSize}
	for i, size := range sizes {
		n += maskIf(p&(1<<i) != 0, size)
	}
	return n
}

type opcodeInfo struct {
	parts         Parts
	extensionSize uint8 // total size of the extension headers
	service       hw.QPType
}

// opcodes is indexed by Opcode. The entry of an unknown opcode is zero.
var opcodes = func() (table [256]opcodeInfo) {
	for i, o := range operations {
		add := func(service Opcode, t hw.QPType, parts Parts) {
			table[service|Opcode(i)] = opcodeInfo{parts, parts.size(), t}
		}
		add(RC, hw.RC, o.parts)
		if Opcode(i) <= WriteOnlyImm {
			add(UC, hw.UC, o.parts)
		}
		if Opcode(i) == SendOnly || Opcode(i) == SendOnlyImm {
			add(UD, hw.UD, DETH|o.parts)
		}
	}
	table[CNP] = opcodeInfo{parts: cnpReserved, extensionSize: cnpReservedSize}
	return table
}()
