package hwtest

import (
	"errors"
	"sync/atomic"

	"github.com/dpeng/dpeng/hw"
)

func testRevokeAccess(s suite) {
	for _, o := range origins {
		eachOp(remoteOps, func(name string, typ hw.QPType, op hw.Opcode) {
			s.testColdAndWarm(name+"/"+string(o), func(f *fixture) { testRevokeIdleQP(f.connect(typ).allocateRegions(newLayout(allocated, o), 0), op) })
		})
	}
	s.target.Sample = 1
	for _, o := range origins {
		s.testColdAndWarm("under load/"+string(o), func(f *fixture) { testRevokeUnderLoad(f, o) })
	}
	s.testColdAndWarm("outstanding sends complete", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 100_000)
		p := c.newBatch(newTransfer(hw.OpSend, 0, c.largeMessageSize()), newTransfer(hw.OpWrite, 50_000, 10_000), newTransfer(hw.OpRead, 70_000, 10_000))
		p.postSends()
		f.waitForIdle()
		must(f, c.a.qp.RevokeAccess())
		p.postRecvs()
		p.check()
	})
	s.test("in ERROR", func(f *fixture) {
		e := f.newPairInState(hw.RC, hw.StateError).a
		must(f, e.qp.RevokeAccess())
		e.expectState(hw.StateError)
	})
	s.test("UD", func(f *fixture) {
		c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
		must(f, c.b.qp.RevokeAccess())
		c.run(newTransfer(hw.OpSend, 0, 100))
	})
}

// testRevokeIdleQP revokes access to b. Sends in both directions and b's own requests
// must still work, and op from a must change nothing. A reset then restores access.
func testRevokeIdleQP(c *conn, op hw.Opcode) {
	t := newTransfer(op, 0, c.largeMessageSize())
	c.run(t)
	must(c, c.b.qp.RevokeAccess())
	state, attr := c.b.query()
	expectEqual(c, "state", state, hw.StateRTS)
	expectEqual(c, "access flags", attr.Access, 0)
	c.run(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
	c.reversed().run(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
	c.reversed().run(t)

	p := c.newBatch(t.withoutEffect())
	p.postRecvs()
	p.postSends()
	if c.typ() == hw.RC {
		p.expectedSends = failedCompletions(hw.RemoteInvalidRequest, p.expectedSends)
	}
	c.a.expectSends(p.expectedSends...)
	c.waitForIdle()
	if c.typ() == hw.RC {
		c.b.expectState(hw.StateError)
	}
	c.verify()
	c.restart()
	c.b.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
	c.run(t)
}

// testRevokeUnderLoad checks that a peer that writes continuously changes no byte after
// RevokeAccess has returned.
func testRevokeUnderLoad(f *fixture, o memoryOrigin) {
	const size = 1 << 20
	c := f.connect(hw.RC).allocateRegions(newLayout(allocated, o), size)
	wr := c.newBatch(newTransfer(hw.OpWrite, 0, size)).sends[0]
	var started atomic.Bool
	wait := f.spawnTasks(repeatUntilError(hw.RemoteInvalidRequest, func() error {
		err := c.a.postRepeatedly(wr, &started)
		if errors.Is(err, hw.RetryExceeded) && c.b.qp.Err() != nil {
			// If the writer is descheduled during a copy, shm fails the responder's QP
			// at once, and so sends no NAK.
			return hw.RemoteInvalidRequest
		}
		return err
	}))
	f.waitUntil("traffic", started.Load)
	must(f, c.b.qp.RevokeAccess())
	c.b.randomize(singleExtent(0, size))
	wait()
	f.waitForIdle()
	c.b.verify()
}

// postRepeatedly executes wr 16 times without yielding, so that a concurrent revocation is
// likely to overlap a copy. It sets started after the first success.
func (e *endpoint) postRepeatedly(wr hw.SendWR, started *atomic.Bool) error {
	for range 16 {
		if err := e.postAndWait(wr); err != nil {
			return err
		}
		started.Store(true)
	}
	return nil
}
