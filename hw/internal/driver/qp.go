package driver

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

var (
	// ErrQPClosed is returned by the methods of a closed QP.
	ErrQPClosed = fmt.Errorf("QP: %w", hw.ErrClosed)

	errNotConnected = fmt.Errorf("%w: sends need a QP in RTS: connect it first", hw.ErrState)
	errReset        = fmt.Errorf("%w: receives need a QP that has left RESET", hw.ErrState)
	errHasSRQ       = fmt.Errorf("%w: this QP receives from an SRQ: post to that", hw.ErrInvalid)
)

// QPConfig describes the driver's side of a QP.
type QPConfig struct {
	Num            hw.QPN
	Type           hw.QPType
	Size           hw.QPSize
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ
	MaxMessage     int
	Caps           hw.Caps // of the device
	// CheckDest returns an error if the QP cannot use a destination, whose AH is not nil.
	CheckDest func(*hw.Dest) error
	// Rings resets the QP's rings and returns their writers. It is called on creation, and
	// on each transition to RESET.
	Rings func() (format.SendWriter, format.RecvWriter)
	// NeedsSoftwareFlush is set if the device writes no CQE for outstanding requests when
	// the QP is reset or destroyed. The driver then reports them as flushed.
	NeedsSoftwareFlush bool
	// ReportsChecksums is set if the CQs' readers report a valid checksum only where the
	// device has verified it, even without [hw.CapChecksums].
	ReportsChecksums bool
}

// A QP is the driver's side of a queue pair.
type QP struct {
	num                hw.QPN
	typ                hw.QPType
	ops                opSet
	fastPathOps        opSet // opcodes that need no opcode-specific check
	sendFlags          hw.SendFlags
	recvFlags          hw.CompletionFlags // the flags that are passed on from a CQE
	inline             int
	maxMessage         int
	checkDeviceDest    func(*hw.Dest) error
	rings              func() (format.SendWriter, format.RecvWriter)
	needsSoftwareFlush bool
	srq                *SRQ

	send sendQueue
	recv recvQueue
}

// NewQP returns a QP in RESET.
func NewQP(cfg QPConfig) (*QP, error) {
	q := &QP{
		num:                cfg.Num,
		typ:                cfg.Type,
		inline:             cfg.Size.Inline,
		maxMessage:         cfg.MaxMessage,
		checkDeviceDest:    cfg.CheckDest,
		rings:              cfg.Rings,
		needsSoftwareFlush: cfg.NeedsSoftwareFlush,
		srq:                cfg.SRQ,
		send: sendQueue{
			workQueue: workQueue{cq: cfg.SendCQ, depth: cfg.Size.SendDepth, maxSGEs: cfg.Size.SendSGEs, errFull: errSendFull},
			posted:    make([]postedSend, memutil.CeilPow2(cfg.Size.SendDepth)),
			stats:     newSendStats(),
		},
		recv: recvQueue{
			workQueue: workQueue{cq: cfg.RecvCQ, depth: cfg.Size.RecvDepth, maxSGEs: cfg.Size.RecvSGEs, errFull: errRecvFull},
		},
	}
	if q.applyCaps(cfg.Caps); cfg.ReportsChecksums {
		q.recvFlags |= hw.IPCsumOK | hw.L4CsumOK
	}
	if q.srq == nil {
		q.recv.ids = make([]uint64, memutil.CeilPow2(cfg.Size.RecvDepth))
	}
	q.resetWriters()
	q.setPostErrors(hw.StateReset)
	if err := q.recv.cq.attach(q, q.srq); err != nil {
		return nil, err
	}
	return q, q.send.cq.attach(q, nil)
}

// applyCaps computes the opcodes and flags that the QP supports on a device with caps.
func (q *QP) applyCaps(caps hw.Caps) {
	for op := hw.OpSend; !op.IsRecv(); op++ {
		if q.typ.Supports(op) && (op != hw.OpSendInvalidate || caps.Has(hw.CapInvalidate)) {
			q.ops |= 1 << op
		}
	}
	q.sendFlags, q.recvFlags = commonFlags, hw.HasImm|hw.Invalidated
	if q.typ.IsDatagram() {
		q.recvFlags |= hw.HasGRH // Adapters set it for every RoCE packet, but only UD stores the GRH.
	} else {
		q.fastPathOps = q.ops &^ (1<<hw.OpCompareSwap | 1<<hw.OpFetchAdd)
	}
	if OffloadsChecksums(q.typ, caps) {
		q.sendFlags |= checksumFlags
		q.recvFlags |= hw.IPCsumOK | hw.L4CsumOK
	}
}

// OffloadsChecksums reports whether a type of QP has checksum offload on a device.
func OffloadsChecksums(t hw.QPType, caps hw.Caps) bool {
	return t == hw.UD && caps.Has(hw.CapChecksums)
}

func (q *QP) resetWriters() {
	q.send.writer, q.recv.writer = q.rings()
	q.send.errorReporter, _ = q.send.writer.(PostErrorReporter)
	q.recv.errorReporter, _ = q.recv.writer.(PostErrorReporter)
}

// Modify calls change with posts blocked. For a transition to RESET, change must write a
// CQE for every request that requires one.
func (q *QP) Modify(to hw.State, change func() error) error {
	defer q.lock()()
	if q.send.writer == nil {
		return ErrQPClosed
	}
	if err := change(); err != nil {
		return err
	}
	if to == hw.StateReset {
		q.retireAll()
		q.resetWriters()
	}
	q.setPostErrors(to)
	return nil
}

// Close calls flush, which must write a CQE for every request that requires one, and drops
// the references to the rings. The completions can still be polled.
func (q *QP) Close(flush func()) {
	defer q.lock()()
	flush()
	q.retireAll()
	q.send.cq.detach(q, nil)
	q.recv.cq.detach(q, q.srq)
	q.send.writer, q.recv.writer = nil, nil
	q.send.postError, q.recv.postError = ErrQPClosed, ErrQPClosed
}

func (q *QP) lock() (unlock func()) {
	q.send.mu.Lock()
	q.recv.mu.Lock()
	return func() {
		q.recv.mu.Unlock()
		q.send.mu.Unlock()
	}
}

// setPostErrors sets which posts state rejects.
func (q *QP) setPostErrors(state hw.State) {
	q.send.postError, q.recv.postError = nil, nil
	if state < hw.StateRTS {
		q.send.postError = errNotConnected
	}
	switch {
	case q.srq != nil:
		q.recv.postError = errHasSRQ
	case state == hw.StateReset:
		q.recv.postError = errReset
	}
}
