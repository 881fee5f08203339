package soak

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// queueDepth is the depth of every work queue.
const queueDepth = 64

// A request holds the expected fields of a work request's completion.
type request struct {
	op         hw.Opcode
	size       int
	unsignaled bool
	flags      hw.CompletionFlags
	imm        uint32
	endsRound  bool // the round waits for its completion
}

// A requestTracker checks that the requests of one work queue complete exactly once, in order.
type requestTracker struct {
	qp       hw.QPN
	baseID   uint64 // the ID of request 0
	requests [queueDepth]request

	posted, completed uint64
	failed            bool // after an error, unsignaled requests also generate completions
}

// The work queues of a connection. A request ID holds the queue number above queueShift.
const (
	rcSend = iota
	rcRecv
	auxSend
	auxRecv
	queueCount

	queueShift = 56
)

// addRequest records a request that is about to be posted, and returns its ID.
func (t *requestTracker) addRequest(r request) uint64 {
	t.requests[t.posted%queueDepth] = r
	t.posted++
	return t.baseID + t.posted - 1
}

func (t *requestTracker) outstanding() int { return int(t.posted - t.completed) }

// newFailure returns a failure that describes the request with the given sequence number.
func (t *requestTracker) newFailure(number uint64, kind Kind, format string, args ...any) *Failure {
	r := &t.requests[number%queueDepth]
	return &Failure{Kind: kind, QP: uint32(t.qp), Op: r.op.String(), Size: r.size, Detail: fmt.Sprintf(format, args...)}
}

// completeRequest accounts for wc and the unsignaled requests before it. It returns wc's
// request, or nil if that is not outstanding.
func (t *requestTracker) completeRequest(wc *hw.Completion) (*request, *Failure) {
	number := wc.ID - t.baseID
	switch {
	case number < t.completed:
		return nil, t.newFailure(number, Duplicate, "request %d has completed a second time", number)
	case number >= t.posted || wc.QPN != t.qp:
		return nil, &Failure{Kind: Mismatch, QP: uint32(t.qp), Detail: fmt.Sprintf("a completion matches no posted request: %+v", *wc)}
	}
	var lost *Failure
	for ; t.completed < number; t.completed++ {
		if lost == nil && (t.failed || !t.requests[t.completed%queueDepth].unsignaled) {
			lost = t.newFailure(t.completed, Loss, "request %d has no completion, but the later request %d has completed", t.completed, number)
		}
	}
	t.completed++
	t.failed = t.failed || wc.Status != hw.Success
	return &t.requests[number%queueDepth], lost
}

// verifyCompletion compares a successful RC completion with its request.
func (t *requestTracker) verifyCompletion(wc *hw.Completion, r *request) *Failure {
	const comparedFlags = hw.HasImm | hw.Invalidated
	switch number := wc.ID - t.baseID; {
	case wc.Op != r.op:
		return t.newFailure(number, Mismatch, "the completion's opcode is %v, expected %v", wc.Op, r.op)
	case (r.op.IsRecv() || r.op.IsReadOrAtomic()) && int(wc.Len) != r.size:
		return t.newFailure(number, Mismatch, "the completion's length is %d, expected %d", wc.Len, r.size)
	case r.op.IsRecv() && (wc.Flags&comparedFlags != r.flags || r.flags != 0 && wc.Imm != r.imm):
		return t.newFailure(number, Mismatch, "the completion has flags %#b and immediate %#x, expected %#b and %#x", wc.Flags&comparedFlags, wc.Imm, r.flags, r.imm)
	}
	return nil
}
