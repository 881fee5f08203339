package hwtest

import "github.com/dpeng/dpeng/hw"

// flushCalls are the calls that flush a QP.
var flushCalls = map[string]func(*endpoint) error{
	"ERROR": func(e *endpoint) error { return e.qp.Modify(hw.StateError, e.attr) },
	"RESET": func(e *endpoint) error { return e.qp.Modify(hw.StateReset, e.attr) },
	"Close": func(e *endpoint) error { return e.qp.Close() },
}

func testStates(s suite) {
	eachState(func(name string, typ hw.QPType, state hw.State) {
		s.test("send/"+name, func(f *fixture) { testSendIn(f.newPairInState(typ, state), state) })
		s.test("receive/"+name, func(f *fixture) { testRecvIn(f.newPairInState(typ, state), state) })
	})
	for name, stop := range flushCalls {
		s.testColdAndWarm("flush/"+name, func(f *fixture) {
			c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
			// The first request finds no receive, and blocks the later ones.
			p := c.newBatch(newTransfer(hw.OpSend, 0, 8).withoutEffect(), newTransfer(hw.OpWrite, 0, c.largeMessageSize()).withoutEffect(), newTransfer(hw.OpRead, 0, 8).withoutEffect())
			p.sends[1].Flags = hw.Unsignaled
			reverse := c.reversed().newBatch(emptySends(3)...)
			reverse.postRecvs()
			p.postSends()
			f.waitForIdle()
			must(f, stop(c.a))
			c.a.expectSends(failedCompletions(hw.Flushed, p.expectedSends)...)
			c.a.expectRecvs(failedCompletions(hw.Flushed, reverse.expectedRecvs)...)
			c.a.expectEvents()
			c.verify()
		})
	}
	s.testEachType("reuse after RESET", func(f *fixture, typ hw.QPType) {
		c := f.connect(typ).allocateRegions(defaultLayout, 0)
		for n := range 10 {
			c.run(emptySends(1 + 5*n)...)
			c.reversed().run(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
			c.restart()
		}
	})
	s.test("another peer after RESET", func(f *fixture) {
		c := f.connect(hw.RC)
		c.run(emptySends(1)...)
		c.a.modify(hw.StateReset)
		exchangeAddresses(c.a, f.nodeA.newEndpoint(hw.QPConfig{})).start().run(emptySends(1)...)
	})
	s.testColdAndWarm("SQD waits for started requests", testDrain)
}

// testSendIn checks the outcome of sends that are posted in state.
func testSendIn(c *conn, state hw.State) {
	p := c.newBatch(emptySends(2)...)
	switch state {
	case hw.StateReset, hw.StateInit, hw.StateRTR:
		n, err := c.a.qp.PostSend(p.sends)
		c.expectPosted(n, err, 0, hw.ErrState)
		c.a.expectSends()
	case hw.StateRTS:
		p.run()
	case hw.StateSQD:
		p.postRecvs()
		p.postSends()
		c.waitForIdle()
		c.a.expectSends()
		c.b.expectRecvs()
		c.a.modify(hw.StateRTS)
		p.check()
	case hw.StateSQE, hw.StateError:
		p.postSends()
		c.a.expectSends(failedCompletions(hw.Flushed, p.expectedSends)...)
		if state == hw.StateSQE {
			c.waitForIdle()
			c.a.modify(hw.StateRTS)
			c.run(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
		}
	}
}

// testRecvIn checks the outcome of receives that are posted in state.
func testRecvIn(c *conn, state hw.State) {
	p := c.reversed().newBatch(emptySends(2)...)
	switch state {
	case hw.StateReset:
		n, err := c.a.qp.PostRecv(p.recvs)
		c.expectPosted(n, err, 0, hw.ErrState)
	case hw.StateInit, hw.StateRTR:
		p.postRecvs()
		if state == hw.StateInit {
			c.a.modify(hw.StateRTR)
		}
		p.postSends()
		p.check()
		if c.typ() != hw.UD {
			c.a.expectQPEvent(hw.EventQPEstablished)
		}
	case hw.StateRTS, hw.StateSQD, hw.StateSQE:
		p.run()
	case hw.StateError:
		p.postRecvs()
		c.a.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
	}
	if state != hw.StateInit {
		c.a.expectState(state)
	}
}

func testDrain(f *fixture) {
	f.requireCaps(hw.CapSQD)
	c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
	started := c.newBatch(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
	started.postSends()
	f.waitForIdle()
	c.a.modify(hw.StateSQD)
	f.waitForIdle()
	c.a.expectEvents()

	started.postRecvs()
	started.check()
	c.a.expectEvents(c.a.event(hw.EventQPDrained))

	held := c.newBatch(newTransfer(hw.OpWrite, 0, c.largeMessageSize()).withoutEffect())
	held.postSends()
	f.waitForIdle()
	c.a.modify(hw.StateError)
	c.a.expectSends(failedCompletions(hw.Flushed, held.expectedSends)...)
	c.verify()
}
