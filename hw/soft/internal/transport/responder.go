package transport

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// responder is the receive side of an RC or UC QP.
type responder struct {
	expectedPSN hw.PSN
	msn         uint32 // message sequence number: the count of completed messages

	// The message whose first packet has arrived and whose last has not.
	inSend, inWrite             bool
	writeTarget                 hw.Remote // address of the write's next packet
	writeRemaining, writeLength uint32

	// RC.
	nakSent           bool   // a NAK has requested expectedPSN
	lastOutOfOrderPSN hw.PSN // of the last packet discarded since that NAK
	pendingACK        wire.Syndrome
	needsDelayedACK   bool // a packet without AckRequest is unacknowledged
	nakReason         nakReason
	responses         fifo.Queue[response] // not completely sent
	atomicResults     fifo.Queue[response] // of the latest atomics, replayed for duplicates
	inResponders      bool                 // c is in port.responders
	inDelayedACKs     bool                 // c is in port.delayedACKs
}

// receiveRCRequest executes the packet if it has expectedPSN, and schedules its ACK or NAK.
// A lower PSN is a duplicate. A higher one follows a lost packet, and is dropped.
func (c *conn) receiveRCRequest(h *wire.Header, payload []byte) {
	switch distance := ibproto.SubPSN(h.PSN, c.expectedPSN); {
	case distance < 0:
		c.receiveDuplicate(h)
		return
	case distance > 0:
		c.port.hca.Counters.OutOfOrder++
		// Send one NAK per gap, and another if the requester has retransmitted and
		// expectedPSN was lost again.
		if !c.nakSent || c.pendingACK == noACK && ibproto.SubPSN(h.PSN, c.lastOutOfOrderPSN) <= 0 {
			c.scheduleACK(wire.NAKSequence)
		}
		c.nakSent, c.lastOutOfOrderPSN = true, h.PSN
		return
	}

	if c.nakSent = false; c.pendingACK != noACK {
		c.pendingACK = wire.ACK
	}
	c.qp.MarkEstablished()
	switch status := c.execute(h, payload); {
	case status == hw.RNRRetryExceeded:
		c.port.hca.Counters.RNRNAKs++
		c.nakSent, c.lastOutOfOrderPSN = true, h.PSN
		c.scheduleACK(wireutil.NewRNRNAK(ibproto.EncodeRNRTimer(c.qp.Attr.RNRDelay)))
	case status != hw.Success:
		c.sendFatalNAK(h.PSN, status, c.nakReason)
	case wireutil.OperationOf(h.Opcode).IsReadOrAtomic(): // The response acknowledges every packet up to h.PSN.
		c.pendingACK, c.needsDelayedACK = noACK, false
	case h.AckRequest:
		c.scheduleACK(wire.ACK)
	default:
		c.scheduleDelayedACK()
	}
}

// receiveUCRequest drops the rest of a message after a PSN gap or any error.
func (c *conn) receiveUCRequest(h *wire.Header, payload []byte) {
	counters := &c.port.hca.Counters
	if h.PSN != c.expectedPSN {
		counters.OutOfOrder++
		c.expectedPSN, c.inSend, c.inWrite = h.PSN, false, false
	}
	c.qp.MarkEstablished()
	if wireutil.IsFirst(h.Opcode) {
		c.inSend, c.inWrite = false, false
	} else if !c.inSend && !c.inWrite {
		c.expectedPSN = ibproto.AddPSN(c.expectedPSN, 1)
		return
	}
	status := c.execute(h, payload)
	if status == hw.Success {
		return
	}
	c.expectedPSN, c.inSend, c.inWrite = ibproto.AddPSN(c.expectedPSN, 1), false, false
	if status == hw.RNRRetryExceeded {
		counters.NoReceive++
	} else {
		counters.Refused++
	}
}

// execute executes the packet with expectedPSN and advances expectedPSN, or returns the
// requester's error status. RNRRetryExceeded means that no receive is posted, and changes
// no state. After any other error, an RC QP has failed and c.nakReason is set.
func (c *conn) execute(h *wire.Header, payload []byte) (status hw.Status) {
	opcode, op := h.Opcode, wireutil.OperationOf(h.Opcode)
	switch {
	case len(payload) > c.mtu || !wireutil.IsLast(opcode) && len(payload) != c.mtu:
		return c.reject(reasonPacketLength, c.reportMTUMismatch(h, len(payload), c.mtu))
	case !c.isInSequence(opcode):
		return c.reject(reasonOpcodeSequence, c.explainSequenceError(h))
	case op.IsReadOrAtomic():
		return c.executeReadOrAtomic(h)
	case op.IsSend():
		status = c.executeSend(h, payload)
	default:
		status = c.executeWrite(h, payload)
	}
	if status == hw.Success {
		c.expectedPSN = ibproto.AddPSN(c.expectedPSN, 1)
		if wireutil.IsLast(opcode) {
			c.msn++
		}
	}
	return status
}

// isInSequence reports whether opcode may follow the previous packet's.
func (c *conn) isInSequence(opcode wire.Opcode) bool {
	switch {
	case wireutil.IsFirst(opcode):
		return !c.inSend && !c.inWrite
	case wireutil.OperationOf(opcode).IsSend():
		return c.inSend
	default:
		return c.inWrite
	}
}

func (c *conn) explainSequenceError(h *wire.Header) error {
	expected := "the first packet of a message"
	if c.inSend {
		expected = "the next packet of a send"
	} else if c.inWrite {
		expected = "the next packet of a write"
	}
	return fmt.Errorf("opcode sequence error: PSN %#x is %v, expected %s", h.PSN, h.Opcode, expected)
}

// reportMTUMismatch returns the cause for a packet with the wrong payload length. It logs
// the mismatch for an RC QP, which is about to fail.
func (c *conn) reportMTUMismatch(h *wire.Header, actual, expected int) error {
	if c.qp.Type == hw.RC {
		c.port.hca.Logger.Error("a packet does not fit the path MTU: connect both QPs with the same MTU",
			"qp", c.qp.Num, "mtu", c.mtu, "payload", actual)
	}
	return fmt.Errorf("the %v packet with PSN %#x has a payload of %d bytes, expected %d with an MTU of %d: connect both QPs with the same MTU",
		h.Opcode, h.PSN, actual, expected, c.mtu)
}

func (c *conn) executeSend(h *wire.Header, payload []byte) hw.Status {
	qp := c.qp
	if wireutil.IsFirst(h.Opcode) && !qp.BeginRecv() {
		return hw.RNRRetryExceeded
	}
	if status := qp.Fill(payload); status != hw.Success {
		if c.nakReason = reasonReceiveInaccessible; status == hw.LocalLengthError {
			c.nakReason = reasonReceiveTooShort
		}
		qp.FailRecv(status)
		return hca.RemoteStatus(status)
	}
	if c.inSend = !wireutil.IsLast(h.Opcode); c.inSend {
		return hw.Success
	}
	status := qp.CompleteRecvOfSend(wireutil.OperationOf(h.Opcode), h.Imm, h.Solicited)
	if status != hw.Success {
		c.nakReason = reasonInvalidateKey
	}
	return status
}

func (c *conn) executeWrite(h *wire.Header, payload []byte) hw.Status {
	qp, op, length := c.qp, wireutil.OperationOf(h.Opcode), uint32(len(payload))
	if wireutil.IsFirst(h.Opcode) {
		c.writeTarget, c.writeRemaining, c.writeLength = h.Remote, h.DMALen, h.DMALen
	}
	if length > c.writeRemaining || wireutil.IsLast(h.Opcode) != (length == c.writeRemaining) {
		return c.reject(reasonWriteLength, fmt.Errorf("the %v packet with PSN %#x has a payload of %d bytes, but %d bytes of a write of %d remain",
			h.Opcode, h.PSN, length, c.writeRemaining, c.writeLength))
	}
	// The rkey is checked for each packet, since it may be revoked during the message.
	region, target, violation := qp.ResolveTarget(op, c.writeTarget, c.writeRemaining)
	if violation != hca.NoViolation {
		return c.rejectAccess(op, c.writeTarget, c.writeRemaining, violation)
	}
	if op == hw.OpWriteImm && !qp.BeginRecv() {
		return hw.RNRRetryExceeded
	}
	if !region.MayFault() {
		copy(target, payload)
	} else if !region.Copy(target, payload) {
		return c.rejectAccess(op, c.writeTarget, c.writeRemaining, hca.MemoryFault)
	}
	c.writeTarget, c.writeRemaining, c.inWrite = c.writeTarget.Add(int(length)), c.writeRemaining-length, !wireutil.IsLast(h.Opcode)
	if op == hw.OpWriteImm {
		qp.CompleteRecvOfWrite(h.Imm, c.writeLength, h.Solicited)
	}
	return hw.Success
}
