package mlx4

import "github.com/dpeng/dpeng/hw/internal/format"

// A cqe is an mlx4_cqe, or on error an mlx4_err_cqe.
type cqe struct {
	cqeBody
	last format.Word // owner<<7 | send<<6 | opcode
}

type cqeBody struct {
	qpn       format.BE32 // with cqeTagged
	imm       format.BE32 // immediate data, invalidated rkey, or P_Key index
	source    format.BE32 // GRH<<31 | source QPN
	slVID     format.BE16 // SL<<12, or with cqeTagged, priority<<13 | VLAN ID
	slid      format.BE16
	status    format.BE32
	byteCount format.BE32
	index     format.BE16 // a send's counter, or the slot in an SRQ
	checksum  format.BE16 // on error, vendor code<<8 | syndrome
}

const (
	cqeSize = 32

	cqeTagged  = 1 << 29
	sourceGRH  = 1 << 31
	cqeOwner   = 1 << 7
	cqeSend    = 1 << 6
	opcodeMask = 0x1f
)

// The opcodes of receive and error CQEs. A successful send's CQE has its WQE's opcode.
const (
	opcodeRecvWriteImm   = 0
	opcodeRecv           = 1
	opcodeRecvImm        = 2
	opcodeRecvInvalidate = 3
	opcodeError          = 0x1e
)

// The bits of the checksum status.
const (
	statusL4Good   = 1 << 2
	statusIPv4     = 1 << 22
	statusFragment = 1 << 23
	statusIPv6     = 1 << 24
	statusOptions  = 1 << 25
	statusTCP      = 1 << 26
	statusUDP      = 1 << 27
	statusIPGood   = 1 << 28
)

// The arm record is sequence<<28 | command | consumer counter. The doorbell is
// sequence<<28 | command | CQN, followed by the counter.
const (
	armSolicited = 1 << 24
	armAny       = 2 << 24
)
