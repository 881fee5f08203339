package wireutil

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Kind is the role of a packet in the transport protocol.
type Kind uint8

// The packet kinds.
const (
	KindUnknown Kind = iota // an RD, XRC or reserved opcode
	KindRequest
	KindReadResponse
	KindAck
	KindAtomicAck
	KindCNP
)

// RequestOpcode returns the BTH opcode of one packet of the work request op, which QP type
// t must support. Only the last packet carries the immediate data or the rkey to
// invalidate. Reads, atomics and UD sends are single packets, regardless of first and
// last.
func RequestOpcode(t hw.QPType, op hw.Opcode, first, last bool) wire.Opcode {
	return requestOpcodes[t][op][positionOf(first, last)]
}

// ReadResponseOpcode returns the BTH opcode of one packet of an RDMA READ response.
func ReadResponseOpcode(first, last bool) wire.Opcode {
	return readResponseOpcodes[positionOf(first, last)]
}

// KindOf returns whether o is a request, one of the responses, or a CNP.
func KindOf(o wire.Opcode) Kind { return opcodes[o].kind }

// ServiceOf returns the QP type of a request or response opcode.
func ServiceOf(o wire.Opcode) hw.QPType { return opcodes[o].service }

// OperationOf returns the verbs opcode of a request, or [hw.OpRead] for a read response.
// First and middle packets map to [hw.OpSend] or [hw.OpWrite], even if the message has
// immediate data.
func OperationOf(o wire.Opcode) hw.Opcode { return opcodes[o].op }

// IsFirst reports whether o is the first or only packet of a message.
func IsFirst(o wire.Opcode) bool { return opcodes[o].position&first != 0 }

// IsLast reports whether o is the last or only packet of a message.
func IsLast(o wire.Opcode) bool { return opcodes[o].position&last != 0 }

// A position is the position of a packet in its message.
type position uint8

const (
	middle position = iota
	first
	last
	only // first and last
)

func positionOf(isFirst, isLast bool) (p position) {
	if isFirst {
		p = first
	}
	if isLast {
		p |= last
	}
	return p
}

type opcodeInfo struct {
	kind     Kind
	op       hw.Opcode
	position position
	service  hw.QPType
}

// operations classifies each operation, whatever its service.
var operations = [...]opcodeInfo{
	wire.SendFirst:          {kind: KindRequest, op: hw.OpSend, position: first},
	wire.SendMiddle:         {kind: KindRequest, op: hw.OpSend, position: middle},
	wire.SendLast:           {kind: KindRequest, op: hw.OpSend, position: last},
	wire.SendLastImm:        {kind: KindRequest, op: hw.OpSendImm, position: last},
	wire.SendOnly:           {kind: KindRequest, op: hw.OpSend, position: only},
	wire.SendOnlyImm:        {kind: KindRequest, op: hw.OpSendImm, position: only},
	wire.WriteFirst:         {kind: KindRequest, op: hw.OpWrite, position: first},
	wire.WriteMiddle:        {kind: KindRequest, op: hw.OpWrite, position: middle},
	wire.WriteLast:          {kind: KindRequest, op: hw.OpWrite, position: last},
	wire.WriteLastImm:       {kind: KindRequest, op: hw.OpWriteImm, position: last},
	wire.WriteOnly:          {kind: KindRequest, op: hw.OpWrite, position: only},
	wire.WriteOnlyImm:       {kind: KindRequest, op: hw.OpWriteImm, position: only},
	wire.ReadRequest:        {kind: KindRequest, op: hw.OpRead, position: only},
	wire.ReadResponseFirst:  {kind: KindReadResponse, op: hw.OpRead, position: first},
	wire.ReadResponseMiddle: {kind: KindReadResponse, op: hw.OpRead, position: middle},
	wire.ReadResponseLast:   {kind: KindReadResponse, op: hw.OpRead, position: last},
	wire.ReadResponseOnly:   {kind: KindReadResponse, op: hw.OpRead, position: only},
	wire.Acknowledge:        {kind: KindAck, position: only},
	wire.AtomicAcknowledge:  {kind: KindAtomicAck, position: only},
	wire.CompareSwap:        {kind: KindRequest, op: hw.OpCompareSwap, position: only},
	wire.FetchAdd:           {kind: KindRequest, op: hw.OpFetchAdd, position: only},
	wire.SendLastInvalidate: {kind: KindRequest, op: hw.OpSendInvalidate, position: last},
	wire.SendOnlyInvalidate: {kind: KindRequest, op: hw.OpSendInvalidate, position: only},
}

// opcodes classifies every opcode that package wire has a layout for.
var opcodes = func() (table [256]opcodeInfo) {
	for service, t := range map[wire.Opcode]hw.QPType{wire.RC: hw.RC, wire.UC: hw.UC, wire.UD: hw.UD} {
		for i, info := range operations {
			if o := service | wire.Opcode(i); o.Has(^wire.Parts(0)) {
				info.service = t
				table[o] = info
			}
		}
	}
	table[wire.CNP] = opcodeInfo{kind: KindCNP, position: only}
	return table
}()

// requestOpcodes and readResponseOpcodes invert opcodes.
var requestOpcodes, readResponseOpcodes = func() (requests [hw.UD + 1][hw.OpFetchAdd + 1][only + 1]wire.Opcode, responses [only + 1]wire.Opcode) {
	for i, info := range opcodes {
		switch o, row := wire.Opcode(i), &requests[info.service][info.op]; {
		case info.kind == KindReadResponse:
			responses[info.position] = o
		case info.kind != KindRequest:
		case info.service == hw.UD || info.op.IsReadOrAtomic():
			*row = [...]wire.Opcode{o, o, o, o}
		default:
			row[info.position] = o
		}
	}
	baseOps := map[hw.Opcode]hw.Opcode{hw.OpSendImm: hw.OpSend, hw.OpSendInvalidate: hw.OpSend, hw.OpWriteImm: hw.OpWrite}
	for t := range hw.UD {
		for op, base := range baseOps {
			copy(requests[t][op][:last], requests[t][base][:last])
		}
	}
	return requests, responses
}()
