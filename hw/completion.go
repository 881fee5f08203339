package hw

// A CQ is a completion queue. Every post reserves a CQ entry, so a CQ cannot overrun. Its
// depth must cover all the requests that may be outstanding.
type CQ interface {
	// Num identifies the CQ in events.
	Num() uint32
	// Poll moves completions into dst, oldest first, and returns how many.
	// It does not wait.
	Poll(dst []Completion) (int, error)
	// Arm asks for one [EventCompletion] when the next completion is added, or
	// with solicitedOnly, the next solicited or failed one. Poll again after
	// arming: a completion that was already there need not raise the event.
	Arm(solicitedOnly bool) error
	// Stats counts the work of the CQ's QPs. It may be called at any time, also after Close.
	Stats() WorkStats
	// Close fails with [ErrBusy] while a QP uses the CQ.
	Close() error
}

// A Completion is the result of a work request. If Status is not Success, only ID, QPN,
// Status and Op are valid, and Op of a receive is [OpRecv].
type Completion struct {
	ID  uint64
	QPN QPN    // the local QP
	Len uint32 // bytes moved; for a UD receive, plus GRHSize
	Imm uint32 // with HasImm the immediate, with Invalidated the revoked rkey

	SrcQPN    QPN    // UD receives only
	SLID      LID    // UD receives only
	PKeyIndex uint16 // GSI receives without an immediate only
	SL        uint8  // UD receives only

	Status Status
	Op     Opcode
	Flags  CompletionFlags
}

// CompletionFlags describe what was received.
type CompletionFlags uint8

// The completion flags.
const (
	HasImm      CompletionFlags = 1 << iota
	HasGRH                      // the buffer starts with a global route header
	Invalidated                 // the sender revoked an rkey
	IPCsumOK                    // the device verified the IPv4 header checksum, or found IPv6, which has none
	L4CsumOK                    // the device verified the TCP or UDP checksum
)

// Has reports whether f includes all of required.
func (f CompletionFlags) Has(required CompletionFlags) bool { return f&required == required }

// CsumOK reports whether the device verified both the IP and the TCP or UDP
// checksum of the payload. False means not verified, rather than wrong.
func (c *Completion) CsumOK() bool { return c.Flags.Has(IPCsumOK | L4CsumOK) }

// NDISChecksums returns the checksum flags as Windows drivers report them, in the bits of
// an NDIS_TCP_IP_CHECKSUM_PACKET_INFO: 0x20 for the IP header alone, 0x38 for all. A
// completion does not distinguish TCP from UDP, and never sets the "failed" bits.
func (c *Completion) NDISChecksums() uint8 {
	const tcpSucceeded, udpSucceeded, ipSucceeded = 1 << 3, 1 << 4, 1 << 5
	switch {
	case c.CsumOK():
		return ipSucceeded | tcpSucceeded | udpSucceeded
	case c.Flags.Has(IPCsumOK):
		return ipSucceeded
	default:
		return 0
	}
}

// GRH reports whether the buffer starts with a global route header.
func (c *Completion) GRH() bool { return c.Flags.Has(HasGRH) }

// Err returns nil if the request succeeded, and its [Status] otherwise.
func (c *Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return c.Status
}

// Status is the outcome of a request. After any failure an RC QP is in
// [StateError]; after a failed send a UC or UD QP is in [StateSQE].
type Status uint8 //nolint:errname // It is the verbs term, and includes Success.

// The standard statuses.
const (
	Success Status = iota
	LocalLengthError
	LocalQPOperationError
	LocalProtectionError
	Flushed
	WindowBindError
	BadResponse
	LocalAccessError
	RemoteInvalidRequest
	RemoteAccessError
	RemoteOperationError
	RetryExceeded
	RNRRetryExceeded
	RemoteAbort
	GeneralError
)

// Error describes the status. [QP.Err] gives the specific cause.
func (s Status) Error() string {
	return enumName(s,
		"success",
		"local length error: the message is longer than the receive buffer, or than the MTU on UD",
		"local QP operation error: the request is malformed or does not suit the QP",
		"local protection error: check the lkey, its domain, its bounds and LocalWrite",
		"flushed: the QP failed or was closed before the request completed",
		"memory window bind error",
		"bad response: the peer's response is malformed or unexpected",
		"local access error: a write with immediate violated a region's key, bounds or access flags",
		"remote invalid request: the peer's buffer is too short, its QP forbids the operation or has another MTU, an atomic is unaligned, or the key cannot be invalidated",
		"remote access error: check the rkey, its domain, its bounds and its access flags",
		"remote operation error: the peer's receive request is faulty",
		"retries exhausted",
		"RNR retries exhausted: the peer has no receive posted",
		"remote abort",
		"general error",
	)
}
