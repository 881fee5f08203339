package format

import "github.com/dpeng/dpeng/hw"

// The opcodes and error syndromes that all Mellanox ring formats share.
var (
	opcodes = [...]uint8{
		hw.OpSend:           0x0a,
		hw.OpSendImm:        0x0b,
		hw.OpSendInvalidate: 0x01,
		hw.OpWrite:          0x08,
		hw.OpWriteImm:       0x09,
		hw.OpRead:           0x10,
		hw.OpCompareSwap:    0x11,
		hw.OpFetchAdd:       0x12,
	}
	syndromes = [...]uint8{
		hw.LocalLengthError:      0x01,
		hw.LocalQPOperationError: 0x02,
		hw.LocalProtectionError:  0x04,
		hw.Flushed:               0x05,
		hw.WindowBindError:       0x06,
		hw.BadResponse:           0x10,
		hw.LocalAccessError:      0x11,
		hw.RemoteInvalidRequest:  0x12,
		hw.RemoteAccessError:     0x13,
		hw.RemoteOperationError:  0x14,
		hw.RetryExceeded:         0x15,
		hw.RNRRetryExceeded:      0x16,
		hw.RemoteAbort:           0x22,
		hw.GeneralError:          0xff,
	}

	opByCode         = invertCodes(opcodes[:], hw.OpRecv)
	statusBySyndrome = invertCodes(syndromes[:], hw.GeneralError)
)

// invertCodes returns a table that maps each non-zero code to its index in codes, and
// every other value to unknown.
func invertCodes[T ~uint8](codes []uint8, unknown T) (table [256]T) {
	for code := range table {
		table[code] = unknown
	}
	for i, code := range codes {
		if code != 0 {
			table[code] = T(i)
		}
	}
	return table
}

// EncodeOpcode returns the WQE opcode of the send queue operation op.
func EncodeOpcode(op hw.Opcode) uint8 { return opcodes[op] }

// DecodeOpcode is the inverse of EncodeOpcode.
func DecodeOpcode(code uint8) (op hw.Opcode, known bool) {
	op = opByCode[code]
	return op, op != hw.OpRecv
}

// EncodeSyndrome returns the error CQE syndrome for s, which must not be [hw.Success].
func EncodeSyndrome(s hw.Status) uint8 { return syndromes[s] }

// DecodeSyndrome is the inverse of EncodeSyndrome. An unknown syndrome decodes as [hw.GeneralError].
func DecodeSyndrome(syndrome uint8) hw.Status { return statusBySyndrome[syndrome] }
