package hw

// An Opcode names the operation of a request or completion.
type Opcode uint8

// The operations. RC has them all, UC sends and writes, and UD only sends.
const (
	OpSend           Opcode = iota
	OpSendImm               // with Imm
	OpSendInvalidate        // revokes the peer's Remote.RKey; RC only
	OpWrite
	OpWriteImm // with Imm; also consumes one of the peer's receives
	OpRead
	OpCompareSwap // on 8 aligned bytes; the old value is written to the request's 8-byte SGE
	OpFetchAdd    // likewise

	OpRecv         // in completions only: a send arrived
	OpRecvWriteImm // in completions only: a write with immediate arrived
)

func (op Opcode) String() string {
	return enumName(op, "send", "send-imm", "send-invalidate", "write", "write-imm",
		"read", "compare-swap", "fetch-add", "recv", "recv-write-imm")
}

// IsSend reports whether op delivers its data to a receive buffer.
func (op Opcode) IsSend() bool { return op <= OpSendInvalidate }

// IsAtomic reports whether op is compare-swap or fetch-add.
func (op Opcode) IsAtomic() bool { return op == OpCompareSwap || op == OpFetchAdd }

// IsReadOrAtomic reports whether op returns data to the requester.
func (op Opcode) IsReadOrAtomic() bool { return op >= OpRead && op <= OpFetchAdd }

// IsRecv reports whether a completion with op is that of a receive.
func (op Opcode) IsRecv() bool { return op >= OpRecv }

// SendFlags modify a [SendWR].
type SendFlags uint8

// The send flags.
const (
	// Unsignaled suppresses the completion on success. The request occupies its send queue
	// slot until a later one completes, so some requests must be signaled.
	Unsignaled SendFlags = 1 << iota
	// Inline copies the data of a send or write during the post.
	Inline
	// Fence starts the request only after earlier reads and atomics have completed.
	Fence
	// Solicited wakes a receiver whose CQ is armed for solicited completions.
	Solicited
	// FillIPCsum makes the device fill in the IPv4 header checksum of an IPoIB payload as
	// it sends it. The buffer is not modified. It requires a UD QP and [CapChecksums].
	FillIPCsum
	// FillL4Csum is the same for the TCP or UDP checksum.
	FillL4Csum
)

// A SendWR is a work request for a send queue.
type SendWR struct {
	ID    uint64 // returned in the completion
	Op    Opcode
	Flags SendFlags
	Imm   uint32 // big-endian on the wire
	SGL   []SGE  // the data, or the buffer for the result of a read or atomic

	Remote  Remote // target of a write, read or atomic
	Operand uint64 // the value to add, or to swap in
	Compare uint64

	Dest *Dest // UD only
}

// Dest is the destination of a UD send.
type Dest struct {
	AH   AH
	QPN  QPN
	QKey uint32 // with bit 31 set, the sending QP's own Q_Key is used

	PKeyIndex uint16 // from a GSI QP only; any other sends in its own partition
}

// A RecvWR is a work request for a receive queue.
type RecvWR struct {
	ID  uint64 // returned in the completion
	SGL []SGE
}
