package hca

import (
	"fmt"
	"strings"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
)

// PeerLossDelay is how long a link waits, after the peer's host has reported a missing
// port or QP, before it calls FailPeerLost. A disconnect request that is in transit
// arrives within that time, and is then reported as the cause.
const PeerLossDelay = 50 * time.Millisecond

// Err implements [hw.QP].
func (q *QP) Err() error { return q.cause }

// setCause records the first cause of the QP's failure.
func (q *QP) setCause(cause error) {
	switch path := &q.Attr.Path; {
	case q.cause != nil || q.State == hw.StateError:
	case q.Type == hw.UD:
		q.cause = fmt.Errorf("QP %#x: %w", q.Num, cause)
	case path.Global:
		q.cause = fmt.Errorf("QP %#x to QP %#x at %v: %w", q.Num, q.Attr.DestQPN, wire.AddrOf(path.DGID), cause)
	default:
		q.cause = fmt.Errorf("QP %#x to QP %#x at LID %d: %w", q.Num, q.Attr.DestQPN, path.DLID, cause)
	}
}

// Fail moves the QP to ERROR for a cause that no completion reports, and raises event.
func (q *QP) Fail(event hw.EventKind, cause error) {
	q.setCause(cause)
	q.hca.RaiseEvent(event, uint32(q.Num))
	q.fail()
}

// FailPeerLost fails an RC QP whose peer no longer exists. The oldest request, if one
// has started, completes with RetryExceeded; otherwise the QP raises EventQPFatal.
func (q *QP) FailPeerLost(cause error) {
	if cause = fmt.Errorf("%w: %w", hw.ErrPeerLost, cause); q.HasStartedSends() {
		q.FailSend(hw.RetryExceeded, cause)
	} else {
		q.Fail(hw.EventQPFatal, cause)
	}
}

// FailSend completes the oldest request, which has been fetched, with status, and flushes
// the later ones. An RC QP moves to ERROR, any other to SQE. cause is nil if the link knows
// nothing beyond status. Requests from Peek are invalid after the call.
func (q *QP) FailSend(status hw.Status, cause error) {
	q.setCause(q.explainSend(q.Reread(q.oldest), status, cause))
	q.stageSendCompletion(q.slot(q.oldest), status)
	q.oldest++
	if q.Type == hw.RC {
		q.fail()
		return
	}
	q.State = hw.StateSQE
	q.flushSends()
}

// FailSendOnFault is FailSend for an oldest request whose own memory faulted.
func (q *QP) FailSendOnFault() { q.FailSend(hw.LocalProtectionError, MemoryFault.Explain(0)) }

func (q *QP) explainSend(r *Request, status hw.Status, cause error) error {
	request := fmt.Sprintf("%v of %d bytes", r.Op, r.Length)
	if !r.Op.IsSend() {
		request = describeAccess(r.Op, r.Remote, r.Length)
	}
	if cause == nil && status == hw.LocalProtectionError && r.DataLayout == format.SingleSGE {
		cause = q.explainSGE(q.PD, r.Segment, localAccessOf(r.Op))
	}
	if cause == nil {
		return fmt.Errorf("%s: %w", request, status)
	}
	return fmt.Errorf("%s: %w", request, explainedStatus{status, cause})
}

// explainSGE returns why the device could not access a local SGE.
func (q *QP) explainSGE(pd PD, sge format.Segment, required hw.Access) error {
	violation := MemoryFault
	if region, _ := q.hca.locate(pd, sge.LKey, sge.Addr, sge.Len, required); region == nil {
		violation = q.hca.findViolation(pd, sge.LKey, required)
	}
	return fmt.Errorf("SGE of %d bytes at %#x, lkey %#x: %w", sge.Len, sge.Addr, sge.LKey, q.hca.explainViolation(violation, sge.LKey, required))
}

func describeAccess(op hw.Opcode, remote hw.Remote, length uint32) string {
	return fmt.Sprintf("%v of %d bytes at %#x, rkey %#x", op, length, remote.Addr, remote.RKey)
}

// An explainedStatus replaces the list of possible causes in a status's text with the
// actual one.
type explainedStatus struct {
	status hw.Status
	cause  error
}

func (e explainedStatus) Error() string {
	name, _, _ := strings.Cut(e.status.Error(), ":")
	return name + ": " + e.cause.Error()
}

func (e explainedStatus) Unwrap() []error { return []error{e.status, e.cause} }

// FailRecv completes the current receive with status. An RC QP moves to ERROR. Any
// other keeps its state, so that an oversized datagram from any host cannot stop it.
func (q *QP) FailRecv(status hw.Status) {
	q.CompleteRecv(true).Status = status
	if q.Type != hw.RC {
		return
	}
	var cause error = status
	switch sges := q.segments[:q.segmentCount]; {
	case status == hw.LocalLengthError:
		cause = explainedStatus{status, fmt.Errorf("the message has at least %d bytes, and the receive buffer %d", q.filled, q.recvCapacity())}
	case status == hw.LocalProtectionError && len(sges) == 1:
		cause = explainedStatus{status, q.explainSGE(q.recvPD, sges[0], hw.LocalWrite)}
	}
	q.setCause(fmt.Errorf("receive: %w", cause))
	q.fail()
}
