package hwtest

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
)

// test injects the fault into a request with opcode op, checks the outcome at both endpoints,
// and then reconnects the QPs. Valid requests use only the second region of each endpoint.
func (ft fault) test(c *conn, op hw.Opcode, long bool) {
	healthy := regionKind{allocated, hw.FullAccess}
	c.allocateRegions(layout{
		[]regionKind{{allocated, hw.FullAccess &^ ft.missingLocalAccess}, healthy},
		[]regionKind{{allocated, hw.FullAccess &^ ft.missingRemoteAccess}, healthy},
	}, 64<<10)
	bad := newTransfer(op, 0, 24).withoutEffect()
	if long {
		bad = newTransfer(op, 0, c.largeMessageSize()).withoutEffect()
	}
	switch {
	case ft.testQuirk(c, bad):
	case c.typ() == hw.RC || ft.expected.isLocal():
		ft.testFailure(c, bad)
	default:
		ft.testDrop(c, bad)
	}
	c.restart()
	c.run(newTransfer(hw.OpSend, 0, c.largeMessageSize()).inRegion(1))
}

// injectInto applies the fault to request i of p.
func (ft fault) injectInto(p *batch, i int) {
	if ft.corrupt != nil {
		v := faultTarget{conn: p.conn, wr: &p.sends[i]}
		if v.wr.Op.IsSend() {
			v.recv = &p.recvs[i]
		}
		ft.corrupt(v)
	}
}

// testFailure checks a fault that is reported to the requester. The preceding request must
// succeed, and later requests must be flushed without transferring data.
func (ft fault) testFailure(c *conn, bad transfer) {
	expected := ft.expectedOutcome(c.fixture, bad.op)
	// In RoCE the first packet carries the rkey and the last the immediate, so a multi-packet
	// write fails before the responder knows that it consumes a receive.
	segmented := c.a.port.LinkLayer == hw.Ethernet && totalLength(bad.local) > c.mtu()
	if expected == accessViolation && bad.op == hw.OpWriteImm && !segmented {
		expected.responder, expected.event = hw.LocalAccessError, hw.EventNone
		if c.hasQuirk(genericErrorStatus) {
			expected.responder = hw.RemoteAccessError
		}
	}
	after := []transfer{newTransfer(hw.OpWrite, 1000, c.largeMessageSize()).inRegion(1).withoutEffect(), newTransfer(hw.OpSend, 500, 10).inRegion(1).withoutEffect()}
	if c.typ() == hw.UD {
		after = after[1:]
	}
	if expected.isLocal() && bad.op.IsReadOrAtomic() {
		after[0].flags = hw.Fence // The fault may be detected only when the response arrives.
	}
	// An outstanding send would keep a one-sided request off a device's fast path.
	before, delivered := newTransfer(hw.OpWrite, 0, 10).inRegion(1), 0
	if bad.op.IsSend() {
		before.op, delivered = hw.OpSend, 1
	} else if !c.allows(hw.OpWrite, 1) {
		before.op = hw.OpRead
	}
	p := c.newBatch(slices.Concat([]transfer{before, bad}, after)...)
	reverse := c.reversed().newBatch(newTransfer(hw.OpSend, 50_000, 0).inRegion(1))
	ft.injectInto(p, 1)
	p.sends[1].Flags |= hw.Unsignaled // An unsignaled request still reports a failure.
	reverse.postRecvs()
	p.postRecvs()
	p.postSends()

	c.a.expectSends(slices.Concat(p.expectedSends[:1], failedCompletions(expected.requester, p.expectedSends[1:]))...)
	c.waitForIdle()
	if c.typ() == hw.RC || c.hasQuirk(noSQE) {
		c.a.expectState(hw.StateError)
	} else {
		c.a.expectState(hw.StateSQE)
		c.a.expectRecvs()
		c.a.modify(hw.StateError)
	}
	c.a.expectRecvs(failedCompletions(hw.Flushed, reverse.expectedRecvs)...)
	c.a.expectEvents()

	if expected.isLocal() {
		c.b.expectState(hw.StateRTS)
		c.b.modify(hw.StateError)
		expected.responder = hw.Flushed
	}
	c.b.expectRecvs(slices.Concat(p.expectedRecvs[:delivered], failedCompletions(expected.responder, p.expectedRecvs[delivered:]))...)
	c.b.expectState(hw.StateError)
	c.b.expectQPEvent(expected.event)
	ft.verify(p, bad)
}

// testDrop checks a fault at the receiver of a UC or UD message. The send succeeds, and only a
// faulty receive reports an error.
func (ft fault) testDrop(c *conn, bad transfer) {
	p := c.newBatch(bad)
	ft.injectInto(p, 0)
	if bad.op.IsSend() {
		p.postRecvs()
	}
	p.postSends()
	c.a.expectSends(p.expectedSends...)
	c.waitForIdle()
	if bad.op.IsSend() {
		c.b.expectRecvs(failedCompletions(ft.expectedOutcome(c.fixture, bad.op).responder, p.expectedRecvs)...)
	}
	ft.verify(p, bad)
	if ft.expectedOutcome(c.fixture, bad.op).requester != badReceive.requester { // Whether the QP survives a bad receive is device-specific.
		c.run(newTransfer(hw.OpSend, 0, c.largeMessageSize()).inRegion(1))
		c.b.expectEvents()
	}
}

// verify checks that the failed transfer wrote only the bytes that it was allowed to.
func (ft fault) verify(p *batch, bad transfer) {
	p.Helper()
	switch allButLast := singleExtent(0, totalLength(bad.local)-1); {
	case ft.expected == localProtection && bad.op.IsAtomic(), ft.expected == invalidRequest && bad.op == hw.OpSendInvalidate:
		p.b.syncModel(bad.remote) // A device may check these keys after the transfer.
	case ft.lastByte && bad.op.IsReadOrAtomic():
		p.a.syncModel(allButLast)
	case ft.lastByte:
		p.b.syncModel(allButLast)
	}
	p.b.syncModel(p.grhs)
	p.verify()
}
