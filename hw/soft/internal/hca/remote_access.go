package hca

import (
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// A Violation is the reason why a region cannot be accessed. It travels in shm's NAKs.
type Violation uint8

// The violations.
const (
	NoViolation Violation = iota
	DisabledOnQP
	MisalignedAtomic
	UnknownKey
	WrongDomain
	MissingAccess
	OutOfBounds
	MemoryFault
)

var violationTexts = [...]string{
	DisabledOnQP:     "the responder's QP does not allow the operation",
	MisalignedAtomic: "the address is not a multiple of 8",
	UnknownKey:       "no region has that key",
	WrongDomain:      "the region belongs to another protection domain",
	MissingAccess:    "the region was registered without the required access flag",
	OutOfBounds:      "the range exceeds the region",
	MemoryFault:      "the region's memory faulted: its file was truncated or its disk is full, or it was unmapped",
}

// Explain returns v as an error for a request that required the given access. It
// returns nil for NoViolation and for an unknown value.
func (v Violation) Explain(required hw.Access) error {
	switch {
	case v == NoViolation || v > MemoryFault:
		return nil
	case v == MissingAccess:
		return fmt.Errorf("%s, %v", violationTexts[v], required)
	}
	return errors.New(violationTexts[v])
}

// Status returns the completion status of a write, read or atomic that caused v.
func (v Violation) Status() hw.Status {
	if v <= MisalignedAtomic {
		return hw.RemoteInvalidRequest
	}
	return hw.RemoteAccessError
}

// RequiredAccess returns the access flag that a write, read or atomic requires.
func RequiredAccess(op hw.Opcode) hw.Access {
	switch {
	case op == hw.OpRead:
		return hw.RemoteRead
	case op.IsAtomic():
		return hw.RemoteAtomic
	default:
		return hw.RemoteWrite
	}
}

// RemoteAccess returns the operations that the peer may execute through the QP.
func (q *QP) RemoteAccess() hw.Access {
	if q.Attr.ResponderResources == 0 {
		return q.Attr.Access & hw.RemoteWrite
	}
	return q.Attr.Access & (hw.RemoteWrite | hw.RemoteRead | hw.RemoteAtomic)
}

// RevokeAccess implements [hw.QP].
func (q *QP) RevokeAccess() {
	q.Attr.Access = 0
	if transport, ok := q.Transport.(DirectTransport); ok {
		transport.RevokeGrant()
	}
}

// ResolveTarget returns the length bytes at remote that a peer's write, read or atomic
// addresses. A request of length 0 needs no key and has no region.
func (q *QP) ResolveTarget(op hw.Opcode, remote hw.Remote, length uint32) (*Region, []byte, Violation) {
	required := RequiredAccess(op)
	switch {
	case !q.RemoteAccess().Has(required):
		return nil, nil, DisabledOnQP
	case op.IsAtomic() && (remote.Addr%8 != 0 || length != 8):
		return nil, nil, MisalignedAtomic
	case length == 0:
		return nil, nil, NoViolation
	}
	region, mem := q.hca.locate(q.PD, remote.RKey, remote.Addr, length, required)
	if region == nil {
		return nil, nil, q.hca.findViolation(q.PD, remote.RKey, required)
	}
	return region, mem, NoViolation
}

// findViolation returns why locate failed for the given arguments.
func (h *HCA) findViolation(pd PD, key hw.Key, required hw.Access) Violation {
	switch region := h.Region(key); {
	case region == nil:
		return UnknownKey
	case region.PD != pd:
		return WrongDomain
	case !region.Access.Has(required):
		return MissingAccess
	}
	return OutOfBounds
}

// explainViolation is [Violation.Explain] with the attributes of the local region.
func (h *HCA) explainViolation(v Violation, key hw.Key, required hw.Access) error {
	if region := h.Region(key); region != nil {
		return fmt.Errorf("%w (region of %d bytes at %#x, access %v)", v.Explain(required), len(region.Mem), region.Base, region.Access)
	}
	return v.Explain(required)
}

// RejectAccess fails an RC QP because a peer's write, read or atomic caused v, and
// returns the requester's completion status.
func (q *QP) RejectAccess(op hw.Opcode, remote hw.Remote, length uint32, v Violation) hw.Status {
	status := v.Status()
	if q.Type != hw.RC {
		return status
	}
	cause := fmt.Errorf("rejected the peer's %s: %w", describeAccess(op, remote, length), q.hca.explainViolation(v, remote.RKey, RequiredAccess(op)))
	switch {
	case status != hw.RemoteAccessError:
		q.Fail(hw.EventQPRequestError, cause)
	case op == hw.OpWriteImm && q.BeginRecv(): // The receive reports the error instead of an event.
		q.setCause(cause)
		q.FailRecv(hw.LocalAccessError)
	default:
		q.Fail(hw.EventQPAccessError, cause)
	}
	return status
}

// RejectRequest fails an RC QP because a peer's request is invalid, and returns the
// requester's completion status.
func (q *QP) RejectRequest(cause error) hw.Status {
	if q.Type == hw.RC {
		q.Fail(hw.EventQPRequestError, fmt.Errorf("rejected the peer's request: %w", cause))
	}
	return hw.RemoteInvalidRequest
}

// invalidate revokes key for a send with invalidate. It returns false if the peer may not
// invalidate key.
func (q *QP) invalidate(key hw.Key) bool {
	r := q.hca.Region(key)
	if r == nil || r.PD != q.PD || !r.Access.Has(hw.RemoteInvalidate) {
		return false
	}
	q.hca.Revoke(r)
	return true
}
