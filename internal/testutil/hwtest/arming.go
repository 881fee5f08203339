package hwtest

import (
	"time"

	"github.com/dpeng/dpeng/hw"
)

func completionEvent(cq hw.CQ) hw.Event { return hw.Event{Kind: hw.EventCompletion, Num: cq.Num()} }

// runArmed runs the transfers, and polls only after the receiver's CQ has raised its event.
func (c *conn) runArmed(ts ...transfer) {
	c.Helper()
	p := c.newBatch(ts...)
	p.postRecvs()
	p.postSends()
	c.b.expectEvents(completionEvent(c.b.cfg.RecvCQ))
	p.check()
	c.b.expectEvents()
}

func testArming(s suite) {
	s.testEachType("one shot", func(f *fixture, typ hw.QPType) {
		c := f.connect(typ)
		for range 10 { // enough to wrap the arm doorbell's sequence number
			c.run(emptySends(1)...)
			c.b.expectEvents()
			must(f, c.b.cfg.RecvCQ.Arm(false))
			c.runArmed(emptySends(3)...)
		}
	})
	s.testEachType("send queue", func(f *fixture, typ hw.QPType) {
		p := f.connect(typ).newBatch(emptySends(1)...)
		must(f, p.a.cfg.SendCQ.Arm(false))
		p.postRecvs()
		p.postSends()
		p.a.expectEvents(completionEvent(p.a.cfg.SendCQ))
		p.check()
	})
	eachOp([]hw.Opcode{hw.OpSend, hw.OpSendImm, hw.OpSendInvalidate, hw.OpWriteImm}, func(name string, typ hw.QPType, op hw.Opcode) {
		s.testColdAndWarm("solicited/"+name, func(f *fixture) {
			c := f.connect(typ).allocateRegions(defaultLayout, 0)
			for _, t := range []transfer{newTransfer(op, 0, 8), newTransfer(op, 0, c.largeMessageSize())} {
				must(f, c.b.cfg.RecvCQ.Arm(true))
				c.run(t)
				c.b.expectEvents()
				c.runArmed(t.withFlags(hw.Solicited))
			}
		})
	})
	s.test("solicited, then any", func(f *fixture) {
		c := f.connect(hw.RC)
		must(f, c.b.cfg.RecvCQ.Arm(true))
		must(f, c.b.cfg.RecvCQ.Arm(false))
		c.runArmed(emptySends(1)...)
	})
	s.test("a failure is solicited, and Notify fires for a pending event", func(f *fixture) {
		p := f.connect(hw.RC).newBatch(emptySends(1)...)
		p.postRecvs()
		f.nodeB.stopPoller()
		must(f, p.b.cfg.RecvCQ.Arm(true))
		p.b.modify(hw.StateError)
		select {
		case <-f.nodeB.dev.Notify():
		case <-time.After(waitTimeout):
			f.Fatal("Notify did not fire")
		}
		f.waitUntil("an event", func() bool { return !f.nodeB.pollOnce() && f.nodeB.eventCount() > 0 })
		f.nodeB.expectEvents(completionEvent(p.b.cfg.RecvCQ))
		p.b.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
	})
	for name, stop := range flushCalls {
		s.test("a flush raises the event/"+name, func(f *fixture) {
			p := f.connect(hw.RC).newBatch(emptySends(2)...)
			p.postRecvs()
			must(f, p.b.cfg.RecvCQ.Arm(false))
			must(f, stop(p.b))
			f.nodeB.expectEvents(completionEvent(p.b.cfg.RecvCQ))
			p.b.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
		})
	}
	s.test("polling alone makes progress", func(f *fixture) {
		p := f.connect(hw.RC).allocateRegions(defaultLayout, 1<<20).newBatch(newTransfer(hw.OpWrite, 0, 1<<20))
		f.nodeA.stopPoller()
		f.nodeB.stopPoller()
		p.postSends()
		var actual [1]hw.Completion
		f.waitUntil("the write", func() bool {
			p.b.expectRecvs()
			n, err := p.a.cfg.SendCQ.Poll(actual[:])
			must(f, err)
			return n > 0
		})
		expectEqual(f, "completion", p.a.normalizeCompletion(actual[0]), p.expectedSends[0])
		p.verify()
	})
}
