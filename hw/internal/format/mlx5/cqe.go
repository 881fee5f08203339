package mlx5

import "github.com/dpeng/dpeng/hw/internal/format"

// A cqe is an mlx5_cqe64, or on error an mlx5_err_cqe.
type cqe struct {
	cqeBody
	qpn  format.BE32 // WQE opcode<<24 | QPN
	last format.Word // WQE counter<<16 | opcode<<4 | format<<2 | owner, big-endian
}

type cqeBody struct {
	_         [22]byte
	slid      format.BE16
	source    format.BE32 // GRH<<28 | SL<<24 | source QPN
	checks    uint8
	headers   uint8
	_         [6]byte
	imm       format.BE32 // immediate data, invalidated rkey, or P_Key index
	_         uint32
	byteCount format.BE32
	_         [7]byte
	syndrome  uint8
}

const (
	cqeSize = 64

	checkL3    = 1 << 1
	checkL4    = 1 << 2
	headerL3   = 3 << 2
	headerIPv6 = 1 << 2
	headerIPv4 = 2 << 2
	sourceGRH  = 3 << 28
	opcodeMask = 0xf << 4
	formatMask = 3 << 2 // set if data is scattered to the CQE, or the CQE is compressed
	ownerBit   = 1
)

// The CQE opcodes.
const (
	opcodeSend           = 0
	opcodeRecvWriteImm   = 1
	opcodeRecv           = 2
	opcodeRecvImm        = 3
	opcodeRecvInvalidate = 4
	opcodeSendError      = 13
	opcodeRecvError      = 14
	opcodeInvalid        = 15
)

// The arm record, and the first word of the arm doorbell:
// sequence<<28 | command | consumer counter.
const armSolicited = 1 << 24
