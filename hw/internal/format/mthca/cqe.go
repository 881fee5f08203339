package mthca

import "github.com/dpeng/dpeng/hw/internal/format"

// A cqe is a successful or error completion. A datagram's checksum is split across the top
// bytes of eeContext and source.
type cqe struct {
	cqeBody
	last format.Word // opcode<<24 | cqeSend | cqeOwner
}

type cqeBody struct {
	qpn       format.BE32
	eeContext format.BE32 // checksum's high byte<<24
	source    format.BE32 // checksum's low byte<<24 | source QPN
	slIPOK    uint8       // SL<<4 | cqeIPGood
	gMLPath   uint8       // cqeGRH | destination path bits
	slid      format.BE16
	imm       format.BE32 // immediate data, P_Key index<<16, or on error syndrome<<24
	byteCount format.BE32
	offset    format.BE32 // byte offset of the WQE
}

const (
	cqeSize = 32

	cqeIPGood = 1 << 0
	cqeGRH    = 1 << 7
	cqeSend   = 1 << 23
	cqeOwner  = 1 << 7 // set if the HCA owns the CQE, in every pass

	// A successful send has its WQE's opcode, and a successful receive the BTH opcode of its last packet.
	opcodeRecvError = 0xfe
	opcodeSendError = 0xff
)

// The commands of the arm record and doorbell.
const (
	armSolicited = 1
	armAny       = 2
)
