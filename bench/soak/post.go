package soak

import (
	"time"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/hw"
)

// A round has four steps:
//
//  1. The target fills its buffer and posts the receives.
//  2. The initiator fills its buffer, and posts the operations followed by a barrier.
//  3. On receiving the barrier, the target verifies its buffer, does step 1 for the next
//     round, and replies with a barrier.
//  4. After that reply and its own send completions, the initiator verifies its buffer.
//
// The caller of every function in this file holds c.mu.

// startRound does step 1 on the target, and step 2 on the initiator.
func (c *connection) startRound(number int) {
	c.round.generate(number)
	c.round.fillBuffer(c.memory.Bytes(), c.role)
	if c.role == target {
		c.queueOperationRecvs()
		c.queueBarrierRecv()
		c.postRecvs(c.rc, rcRecv)
		c.pendingCompletions = 1
		return
	}
	c.pendingCompletions = 2 + c.aux.sendDatagrams()
	c.queueBarrierRecv()
	c.postRecvs(c.rc, rcRecv)
	c.queueOperations()
	c.queueBarrier(number)
	c.samples, c.postedAt = c.samples[:0], time.Now()
	c.postSends(c.rc, rcSend)
	if c.closeInFlight && number == c.roundCount-1 {
		c.stop()
	}
}

// advanceRound counts a completion that the round waits for, and after the last does step 3 or 4.
func (c *connection) advanceRound() {
	if c.pendingCompletions--; c.pendingCompletions > 0 || c.stopping {
		return
	}
	done := c.round.number
	c.injectBitFlip()
	if f := c.round.verify(c.memory.Bytes(), c.role); f != nil {
		c.fail(f)
		return
	}
	if c.role == target {
		c.startRound(done + 1)
		c.queueBarrier(done)
		c.postSends(c.rc, rcSend)
		return
	}
	c.link.addCounts(Counts{Ops: uint64(len(c.round.ops)), Bytes: uint64(c.round.byteCount)}, c.samples)
	if done+1 == c.roundCount {
		c.stop()
	} else {
		c.startRound(done + 1)
	}
}

// buildSGL returns the scatter/gather list of op, which is valid until the next post.
func (c *connection) buildSGL(op *operation, mr hw.MR, parts int) []hw.SGE {
	start := len(c.sges)
	c.sges = op.appendSGEs(c.sges, mr, parts)
	return c.sges[start:]
}

func (c *connection) queueOperations() {
	for i := range c.round.ops {
		op := &c.round.ops[i]
		wr := hw.SendWR{
			Op: op.opcode, Flags: op.flags, Imm: op.imm, SGL: c.buildSGL(op, c.memory, sendSGEs),
			Remote: c.remote.Memory.Add(op.offset), Operand: op.operand,
		}
		switch {
		case op.opcode == hw.OpSendInvalidate:
			wr.Remote = hw.Remote{RKey: c.remote.InvalidateKey}
		case op.opcode == hw.OpCompareSwap && op.compareFails:
			wr.Compare = c.round.initialWord(op) ^ 1<<(op.imm%64)
		case op.opcode == hw.OpCompareSwap:
			wr.Compare = c.round.initialWord(op)
		}
		wr.ID = c.trackers[rcSend].addRequest(request{op: op.opcode, size: op.size, unsignaled: op.flags&hw.Unsignaled != 0})
		c.sends = append(c.sends, wr)
	}
}

func (c *connection) queueOperationRecvs() {
	for i := range c.round.ops {
		op := &c.round.ops[i]
		var wr hw.RecvWR
		r := request{op: hw.OpRecvWriteImm, size: op.size, imm: op.imm}
		if op.opcode.IsSend() {
			r.op, wr.SGL = hw.OpRecv, c.buildSGL(op, c.memory, recvSGEs)
		} else if op.opcode != hw.OpWriteImm {
			continue
		}
		if op.hasImm() {
			r.flags = hw.HasImm
		} else if op.opcode == hw.OpSendInvalidate {
			r.flags, r.imm = hw.Invalidated, uint32(c.invalidateKey)
		}
		wr.ID = c.trackers[rcRecv].addRequest(r)
		c.recvs = append(c.recvs, wr)
	}
}

// queueBarrier appends the zero-length send that follows a round's operations, or the reply to
// it. Its fence keeps the target from modifying memory that a retransmitted read still needs.
func (c *connection) queueBarrier(round int) {
	id := c.trackers[rcSend].addRequest(request{op: hw.OpSendImm, endsRound: c.role == initiator})
	c.sends = append(c.sends, hw.SendWR{ID: id, Op: hw.OpSendImm, Flags: hw.Fence, Imm: uint32(round)})
}

func (c *connection) queueBarrierRecv() {
	id := c.trackers[rcRecv].addRequest(request{op: hw.OpRecv, flags: hw.HasImm, imm: uint32(c.round.number), endsRound: true})
	c.recvs = append(c.recvs, hw.RecvWR{ID: id})
}

func (c *connection) postSends(q *qp.QP, queue int) {
	n, err := q.PostSend(c.sends)
	c.finishPost(queue, len(c.sends)-n, err)
}

func (c *connection) postRecvs(q *qp.QP, queue int) {
	n, err := q.PostRecv(c.recvs)
	c.finishPost(queue, len(c.recvs)-n, err)
}

// finishPost untracks the requests that the QP rejected, and resets the lists.
func (c *connection) finishPost(queue, rejectedCount int, err error) {
	c.trackers[queue].posted -= uint64(rejectedCount)
	c.sends, c.recvs, c.sges = c.sends[:0], c.recvs[:0], c.sges[:0]
	c.failOnError(err)
}
