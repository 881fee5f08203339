package transport

import "github.com/dpeng/dpeng/hw"

// transmitUnreliable sends UC and UD requests, which complete as soon as they are sent.
// For UC, c.unacked is the first packet of the request at the cursor.
func (c *conn) transmitUnreliable() {
	qp, faulted := c.qp, false
	r := qp.Peek()
	for budget := packetBudget; r != nil && r.Status == hw.Success && budget > 0; budget-- {
		isLast := true
		if qp.Type == hw.UD {
			faulted = !c.sendDatagram(r)
		} else {
			offset := uint32(int(c.next-c.unacked) * c.mtu)
			length := min(r.Length-offset, uint32(c.mtu))
			isLast, faulted = offset+length == r.Length, !c.sendData(r, offset, length, false)
		}
		if faulted {
			break
		}
		if c.next++; isLast {
			c.unacked = c.next
			qp.Advance(1)
			r = qp.Peek()
		}
	}
	qp.Complete(qp.Cursor())
	switch {
	case r == nil:
	case faulted:
		c.unacked = c.next
		qp.FailSendOnFault()
	case r.Status != hw.Success:
		c.unacked = c.next
		c.failInvalidRequest(r)
	default:
		qp.Schedule()
	}
}
