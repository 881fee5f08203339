package hca

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// responder is the receive side of a QP.
type responder struct {
	recvRing format.RecvReader
	recvPD   PD

	// The receive being filled. Its keys are checked at each copy, since its
	// regions may be deregistered between packets.
	hasCurrentRecv bool
	tag            format.Tag
	segments       []format.Segment
	segmentCount   int
	filled         uint32

	established bool
}

// MarkEstablished records that a valid packet has arrived. The first in RTR raises
// EventQPEstablished.
func (q *QP) MarkEstablished() {
	if q.State == hw.StateRTR && q.Type != hw.UD && !q.established {
		q.established = true
		q.hca.RaiseEvent(hw.EventQPEstablished, uint32(q.Num))
	}
}

// BeginRecv selects the receive for a new message, and reports whether one is posted. A
// receive whose message was abandoned is reused.
func (q *QP) BeginRecv() bool {
	q.filled = 0
	if next := q.hca.recvs[:1]; !q.hasCurrentRecv && q.recvRing.Peek(next) > 0 {
		q.hasCurrentRecv, q.tag = true, next[0].Tag
		q.segmentCount = q.recvRing.List(q.tag, q.segments)
		q.consumeRecvs(1)
	}
	return q.hasCurrentRecv
}

func (q *QP) consumeRecvs(n int) {
	q.recvRing.Consume(n)
	if q.SRQ != nil {
		q.SRQ.checkLimit(q.hca)
	}
}

// Fill appends data to the receive that BeginRecv selected.
func (q *QP) Fill(data []byte) hw.Status {
	skip := q.filled
	q.filled += uint32(len(data))
	for i := 0; len(data) > 0; i++ {
		if i == q.segmentCount {
			return hw.LocalLengthError
		}
		segment := &q.segments[i]
		if skip >= segment.Len {
			skip -= segment.Len
			continue
		}
		region, mem := q.hca.locate(q.recvPD, segment.LKey, segment.Addr, segment.Len, hw.LocalWrite)
		if region == nil {
			return hw.LocalProtectionError
		}
		n := min(len(data), len(mem)-int(skip))
		if !region.Copy(mem[skip:], data[:n]) {
			return hw.LocalProtectionError
		}
		data, skip = data[n:], 0
	}
	return hw.Success
}

// CompleteRecv completes the current receive. The caller sets the completion's other fields
// before it calls the HCA again.
func (q *QP) CompleteRecv(solicited bool) *hw.Completion {
	q.hasCurrentRecv = false
	c := q.RecvCQ.stageOne(solicited)
	c.ID, c.QPN, c.Len, c.Op = uint64(q.tag), q.Num, q.filled, hw.OpRecv
	return c
}

// UndoFill undoes a successful Fill of length bytes, and zeroes them.
func (q *QP) UndoFill(length int) {
	start := q.filled - uint32(length)
	q.filled = start
	_ = q.Fill(make([]byte, length)) // A fault here leaves no readable data.
	q.filled = start
}

// recvCapacity returns the total length of the current receive's buffers.
func (q *QP) recvCapacity() (capacity int) {
	for _, segment := range q.segments[:q.segmentCount] {
		capacity += int(segment.Len)
	}
	return capacity
}

// flushRecvs flushes the QP's receives, but not those that are still in an SRQ.
func (q *QP) flushRecvs() {
	for q.hasCurrentRecv || q.SRQ == nil && q.BeginRecv() {
		q.CompleteRecv(true).Status = hw.Flushed
	}
}

// CompleteRecvOfWrite completes the receive that BeginRecv selected, for a write with immediate.
func (q *QP) CompleteRecvOfWrite(imm, length uint32, solicited bool) {
	c := q.CompleteRecv(solicited)
	c.Op, c.Flags, c.Imm, c.Len = hw.OpRecvWriteImm, hw.HasImm, imm, length
}

// CompleteRecvOfSend completes the receive of a send, with its immediate or the key that it
// invalidates. It returns the status that the peer gets.
func (q *QP) CompleteRecvOfSend(op hw.Opcode, imm uint32, solicited bool) hw.Status {
	if op == hw.OpSendInvalidate && !q.invalidate(hw.Key(imm)) {
		return q.RejectRequest(fmt.Errorf("key %#x is not that of a region with RemoteInvalidate in the QP's domain", imm))
	}
	if !q.hasCurrentRecv { // Revoking the key evicted this QP's peer, which flushed the receive.
		return hw.RemoteOperationError
	}
	switch c := q.CompleteRecv(solicited); op {
	case hw.OpSendImm:
		c.Flags, c.Imm = hw.HasImm, imm
	case hw.OpSendInvalidate:
		c.Flags, c.Imm = hw.Invalidated, imm
	default:
	}
	return hw.Success
}

// RemoteStatus returns the sender's completion status when the receive fails with status.
func RemoteStatus(status hw.Status) hw.Status {
	if status == hw.LocalLengthError {
		return hw.RemoteInvalidRequest
	}
	return hw.RemoteOperationError
}
