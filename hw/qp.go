package hw

import "cmp"

// A QP is a queue pair: a send queue and a receive queue.
type QP interface {
	// Num is the number that completions carry and, unless the QP is a special
	// one, that peers address.
	Num() QPN
	// Config returns the configuration, with defaults filled in.
	Config() QPConfig
	// Query returns the current state and attributes.
	Query() (State, QPAttr, error)
	// Modify moves the QP to a state, and applies the fields of attr that the transition
	// reads (see [QPAttr]). A failed call changes nothing. A transition to [StateError] or
	// [StateReset] flushes every outstanding request.
	Modify(to State, attr QPAttr) error

	// Err returns why the device moved the QP to [StateError] or [StateSQE], with the
	// QP number, the peer and the offending values. It returns nil if the QP has not
	// failed or was flushed by Modify or Close. A kernel device reports nothing beyond
	// the completion's [Status], so there it is always nil.
	Err() error
	// RevokeAccess clears [QPAttr].Access on a connected QP. After it returns, the peer
	// writes no local memory through this QP except posted receive buffers, and its
	// next write, read or atomic fails the QP, as does a write that it is stopped in.
	// Until then the send queue keeps running.
	RevokeAccess() error
	// DetachBuffers lets the caller reuse the buffers of the outstanding send requests with
	// the given ID, and reports whether the device supports that. The requests still execute
	// and complete: a send or write uses a copy of its data, and the result of a read
	// or atomic is discarded. A UC QP may drop its messages in flight instead. Only the
	// software HCA supports it.
	DetachBuffers(id uint64) bool

	// PostSend posts requests in order, with one doorbell. It returns how many it accepted;
	// if n < len(wrs), err tells why wrs[n] was rejected. The QP must have reached
	// [StateRTS] or [StateError].
	PostSend(wrs []SendWR) (n int, err error)
	// PostRecv is like PostSend, for any state but [StateReset].
	PostRecv(wrs []RecvWR) (n int, err error)

	// Join makes a UD QP that has left [StateReset] receive what is sent to a
	// multicast GID and [MulticastQPN], until Leave, a reset or Close.
	Join(group GID) error
	// Leave undoes Join.
	Leave(group GID) error

	// Close flushes every outstanding request and frees the QP. The completions
	// can still be polled.
	Close() error
}

// A QPN is a 24-bit queue pair number.
type QPN uint32

// The reserved destination QP numbers.
const (
	SMIQPN       QPN = 0         // a port's [SMI] QP
	GSIQPN       QPN = 1         // its [GSI] QP
	MulticastQPN QPN = 1<<24 - 1 // the members of a multicast group
)

// GSIQKey is the Q_Key of every [GSI] QP, whatever its attributes ask for.
const GSIQKey = 0x80010000

// A PSN is a 24-bit packet sequence number.
type PSN uint32

// QPType is the transport service of a QP.
type QPType uint8

// The transport services. The last two are the special QPs: UD QPs for management
// datagrams. A port has at most one of each, which binds to it on the transition to INIT.
const (
	RC  QPType = iota // reliable connected
	UC                // unreliable connected
	UD                // unreliable datagram
	SMI               // QP0, for subnet management. It needs an InfiniBand port, and communicates only with QP0.
	GSI               // QP1, for general services. It is in every partition of its port.
)

func (t QPType) String() string { return enumName(t, "RC", "UC", "UD", "SMI", "GSI") }

// IsDatagram reports whether each send of such a QP names its own [Dest].
func (t QPType) IsDatagram() bool { return t >= UD }

// IsSpecial reports whether t is SMI or GSI.
func (t QPType) IsSpecial() bool { return t > UD }

// Supports reports whether a QP of type t can post op.
func (t QPType) Supports(op Opcode) bool {
	switch t {
	case RC:
		return op <= OpFetchAdd
	case UC:
		return op <= OpWriteImm && op != OpSendInvalidate
	default:
		return op <= OpSendImm
	}
}

// QPConfig describes a new QP.
type QPConfig struct {
	Type   QPType
	SendCQ CQ
	RecvCQ CQ  // default SendCQ
	SRQ    SRQ // if set, RC and UD receives come from here
	QPSize
}

// QPSize holds the sizes of a QP's queues. A zero field selects its default.
type QPSize struct {
	SendDepth int // default 128
	RecvDepth int // default 128
	SendSGEs  int // default 4
	RecvSGEs  int // default 1
	Inline    int // bytes; default 64
}

// WithDefaults returns s with every zero field set to its default.
func (s QPSize) WithDefaults() QPSize {
	return QPSize{
		SendDepth: cmp.Or(s.SendDepth, 128),
		RecvDepth: cmp.Or(s.RecvDepth, 128),
		SendSGEs:  cmp.Or(s.SendSGEs, 4),
		RecvSGEs:  cmp.Or(s.RecvSGEs, 1),
		Inline:    cmp.Or(s.Inline, 64),
	}
}

// An SRQ is a receive queue that QPs share. It reserves its whole depth in
// each CQ that those QPs receive on.
type SRQ interface {
	// Num identifies the SRQ in events.
	Num() uint32
	// PostRecv is like [QP.PostRecv].
	PostRecv(wrs []RecvWR) (n int, err error)
	// Arm asks for one [EventSRQLimit] when a message leaves fewer than limit
	// receives in the queue.
	Arm(limit int) error
	// Close fails with [ErrBusy] while a QP uses the SRQ. Receives that no QP has consumed
	// get no completion: their buffers are the caller's when Close returns.
	Close() error
}

// SRQConfig describes a new SRQ. A zero field selects its default.
type SRQConfig struct {
	Depth int // default 1024
	SGEs  int // default 1
}

// WithDefaults returns c with every zero field set to its default.
func (c SRQConfig) WithDefaults() SRQConfig {
	return SRQConfig{Depth: cmp.Or(c.Depth, 1024), SGEs: cmp.Or(c.SGEs, 1)}
}
