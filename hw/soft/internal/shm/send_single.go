package shm

import (
	"github.com/dpeng/dpeng/hw"
)

// A short send that is posted by itself, such as an RPC request or reply, is sensitive to
// latency, and setting up the loops of send_batch.go would add a quarter to it. Both sides
// therefore have a fast path for it, which changes no state in any other case.

// sendSingle is Transmit for exactly one short send, and reports whether it applied.
func (c *conn) sendSingle() bool {
	qp, s := c.qp, c.session
	if s == nil || s.successor != nil || qp.Type == hw.UD {
		return false
	}
	region, data := qp.PeekSingleSend()
	buffer := s.out.Reserve()
	if data == nil || len(data) > maxInRingBytes || buffer == nil || c.offset > 0 {
		return false
	}
	const start = batchHeaderSize + packetHeaderSize
	record := buffer[:start+paddedSize(uint32(len(data)))]
	if !region.Copy(record[start:], data) {
		return false
	}
	qp.Advance(1)
	c.twoSidedEnd = qp.Cursor()
	newPacketHeader(hw.OpSend, 0, uint32(len(data))).put(record[batchHeaderSize:])
	c.publishBatch(s, record, qp.Attr.DestQPN, qp.Cursor()-1, 1)
	return true
}

// receiveSingle is executeBatch for a batch of one short send, and reports whether it
// delivered the send.
func (c *conn) receiveSingle(b []byte) bool {
	if len(b) < packetHeaderSize || c.qp.Type == hw.UD {
		return false
	}
	p, data := packetHeader(le.Uint64(b)), b[packetHeaderSize:]
	if !p.isSend(0) || paddedSize(p.length()) > len(data) || !c.qp.ReceiveSingle(data[:p.length()]) {
		return false
	}
	c.expectedPSN++
	c.inSend, c.inWrite = false, false
	return true
}
