package hwtest

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// shortTimeout is the ACK timeout of QPs whose peer never responds.
const shortTimeout = 2 * time.Millisecond

// runWithLateReceives is like run, but posts the receives only after the first RNR NAK.
func (c *conn) runWithLateReceives(ts ...transfer) {
	c.Helper()
	p := c.newBatch(ts...)
	p.postSends()
	c.waitForIdle()
	c.a.expectSends()
	p.postRecvs()
	p.check()
}

func testRetries(s suite) {
	eachOp([]hw.Opcode{hw.OpSend, hw.OpWriteImm}, func(name string, typ hw.QPType, op hw.Opcode) {
		for _, n := range []int{8, 40_000} {
			name := fmt.Sprintf("%s/%d", name, n)
			if typ != hw.RC {
				s.testColdAndWarm("no receive/"+name, func(f *fixture) { testNoReceive(f.connect(typ), op, n) })
				continue
			}
			s.testColdAndWarm("late receive/"+name, func(f *fixture) {
				f.connect(typ).allocateRegions(defaultLayout, 4*n).runWithLateReceives(
					newTransfer(op, 0, n), newTransfer(hw.OpWrite, n, n), newTransfer(hw.OpRead, 2*n, n), newTransfer(op, 3*n, n))
			})
			for _, retries := range []int{0, 6} {
				s.testColdAndWarm(fmt.Sprintf("RNR/%s/%d retries", name, retries), func(f *fixture) {
					testRNRExhausted(f.connect(typ, func(a, _ *hw.QPAttr) { a.RNRRetries = retries }), op, n)
				})
			}
		}
	})
	s.test("receives posted one at a time", func(f *fixture) {
		p := f.connect(hw.RC).newBatch(emptySends(20)...)
		p.postSends()
		for i, wr := range p.recvs {
			p.b.postRecv(wr)
			p.b.expectRecvs(p.expectedRecvs[i])
			p.a.expectSends(p.expectedSends[i])
		}
	})
	s.test("RNR consumes no transport retry", func(f *fixture) {
		f.connect(hw.RC, func(a, _ *hw.QPAttr) { a.Timeout, a.Retries = waitTimeout, 0 }).runWithLateReceives(emptySends(1)...)
	})

	for name, makeUnresponsive := range map[string]func(*endpoint){
		"closed":   func(e *endpoint) { must(e, e.qp.Close()) },
		"in ERROR": func(e *endpoint) { e.modify(hw.StateError) },
		"in INIT": func(e *endpoint) {
			e.modify(hw.StateReset)
			e.modify(hw.StateInit)
		},
		"at an earlier PSN": func(e *endpoint) {
			e.modify(hw.StateReset)
			e.attr.RecvPSN = (e.attr.RecvPSN - 1000) % (1 << 24)
			must(e, hw.Connect(e.qp, e.attr))
		},
	} {
		s.testColdAndWarm("peer "+name, func(f *fixture) { testSilentPeer(f, makeUnresponsive) })
	}
	s.testEachType("no such port", func(f *fixture, typ hw.QPType) {
		c := f.newPair(hw.QPConfig{Type: typ}, hw.QPConfig{Type: typ})
		p := c.newBatch(emptySends(2)...)
		must(f, f.nodeB.dev.Close())
		c.a.attr.Timeout = shortTimeout
		must(f, hw.Connect(c.a.qp, c.a.attr))
		p.postSends()
		if typ == hw.RC {
			p.expectedSends = failedCompletions(hw.RetryExceeded, p.expectedSends)
		}
		c.a.expectSends(p.expectedSends...)
	})
}

// testNoReceive checks that UC and UD silently drop a message that finds no receive.
func testNoReceive(c *conn, op hw.Opcode, n int) {
	lost := newTransfer(op, 0, min(n, c.maxMessageSize())).withoutEffect()
	p := c.allocateRegions(defaultLayout, 0).newBatch(lost)
	p.postSends()
	c.a.expectSends(p.expectedSends...)
	c.waitForIdle()
	c.syncModelAfterWriteImm(lost)
	c.verify()
	if op == hw.OpWriteImm && n > c.mtu() && c.hasQuirk(stallsUCAfterDrop) {
		return
	}
	c.run(newTransfer(hw.OpSend, 0, 9))
	c.b.expectEvents()
}

func testRNRExhausted(c *conn, op hw.Opcode, n int) {
	first := newTransfer(op, 0, n).withoutEffect()
	p := c.allocateRegions(defaultLayout, 2*n).newBatch(first, newTransfer(hw.OpWrite, n, n).withoutEffect())
	p.postSends()
	c.a.expectSends(failedCompletions(hw.RNRRetryExceeded, p.expectedSends)...)
	c.a.expectState(hw.StateError)
	c.waitForIdle()
	c.b.expectState(hw.StateRTS)
	c.b.expectEvents()
	c.syncModelAfterWriteImm(first)
	c.verify()
}

// syncModelAfterWriteImm accepts any data from a write with immediate, which needs its receive
// only after the data has been written.
func (c *conn) syncModelAfterWriteImm(t transfer) {
	if t.op == hw.OpWriteImm {
		c.b.syncModel(t.remote)
	}
}

// testSilentPeer waits for the timeouts of several operations concurrently.
func testSilentPeer(f *fixture, makeUnresponsive func(*endpoint)) {
	timeout := shortTimeout
	if f.warm {
		timeout = 100 * time.Millisecond // The warm-up must not time out.
	}
	var batches []*batch
	for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead} {
		c := f.connect(hw.RC, func(a, _ *hw.QPAttr) { a.Timeout = timeout }).allocateRegions(defaultLayout, 0)
		makeUnresponsive(c.b)
		p := c.newBatch(newTransfer(op, 0, c.largeMessageSize()).withoutEffect(), newTransfer(hw.OpWrite, 0, 8).withoutEffect())
		p.postSends()
		batches = append(batches, p)
	}
	for _, p := range batches {
		p.a.expectSends(failedCompletions(hw.RetryExceeded, p.expectedSends)...)
		p.a.expectState(hw.StateError)
		p.verify()
	}
}
