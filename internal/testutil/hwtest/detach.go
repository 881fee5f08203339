package hwtest

import (
	"bytes"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

func testDetachBuffers(s suite) {
	eachOp(allOps, func(name string, typ hw.QPType, op hw.Opcode) {
		for _, o := range origins {
			for _, size := range []int{200, 40_001, 1 << 20} {
				if op.IsAtomic() && size > 200 || typ != hw.RC && size > 40_001 {
					continue
				}
				name := fmt.Sprintf("%s/%s/%d", name, o, size)
				s.testColdAndWarm("unpolled peer/"+name, func(f *fixture) { testDetachWithUnpolledPeer(f.connect(typ), o, op, size) })
				if typ == hw.RC {
					s.testColdAndWarm("RNR/"+name, func(f *fixture) { testDetachDuringRNR(f.connect(typ), o, op, size) })
				}
			}
		}
	})
	s.target.Sample = 1
	s.testColdAndWarm("only the given ID", testDetachSelectsByID)
	s.testColdAndWarm("region closed afterwards", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 3*40_001)
		n := c.largeMessageSize()
		ts := []transfer{newTransfer(hw.OpSend, 0, n), newTransfer(hw.OpWrite, n, n), newTransfer(hw.OpRead, 2*n, n)}
		p := c.newBatch(ts...)
		p.postSends()
		f.waitForIdle()
		for i, t := range ts {
			p.detachAndRefill(i, t)
		}
		if !f.hasQuirk(noDetach) {
			c.a.replaceRegions(defaultLayout.a, n)
		}
		p.postRecvs()
		p.check()
	})
}

// detachAndRefill detaches request i, which was planned from t, and overwrites its local
// buffers. The peer's model keeps the original data, and the local model gets the new
// data. On a device that cannot detach, the request must execute unchanged.
func (p *batch) detachAndRefill(i int, t transfer) {
	p.Helper()
	detached := p.a.qp.DetachBuffers(p.sends[i].ID)
	expectEqual(p, "DetachBuffers", detached, !p.hasQuirk(noDetach))
	if detached {
		p.a.randomize(t.local)
	}
}

// testDetachDuringRNR detaches a request that gets RNR NAKs, or that is queued behind a
// send that does.
func testDetachDuringRNR(c *conn, o memoryOrigin, op hw.Opcode, size int) {
	t := newTransfer(op, 0, size)
	ts := []transfer{t}
	if !consumesRecv(op) {
		ts = append(emptySends(1), t)
	}
	p := c.allocateRegions(newLayout(o, o), size).newBatch(ts...)
	p.postSends()
	c.waitForIdle()
	c.a.expectSends()
	p.detachAndRefill(len(ts)-1, t)
	c.waitForIdle()
	p.postRecvs()
	p.check()
	c.run(t)
}

// testDetachWithUnpolledPeer detaches a request while nothing polls the peer's device.
func testDetachWithUnpolledPeer(c *conn, o memoryOrigin, op hw.Opcode, size int) {
	t := newTransfer(op, 0, min(size, c.maxMessageSize()))
	p := c.allocateRegions(newLayout(o, o), size).newBatch(t, emptySends(1)[0])
	var before []byte
	c.b.mem[0].withMemory(func(mem []byte) { before = bytes.Clone(mem) })
	p.postRecvs()
	func() {
		c.nodeB.mu.Lock() // Blocks the peer's poller.
		defer c.nodeB.mu.Unlock()
		p.postSends()
		p.detachAndRefill(0, t)
	}()
	if c.typ() == hw.UC && c.hasQuirk(dropsDetachedUC) {
		c.waitForIdle()
		var dropped bool
		c.b.mem[0].withMemory(func(mem []byte) { dropped = bytes.Equal(mem, before) })
		if dropped {
			c.a.expectSends(p.expectedSends...)
			c.b.expectRecvs()
			c.b.syncModel(t.remote)
			c.restart()
			c.b.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
			p.expectedSends, p.expectedRecvs = nil, nil
		}
	}
	p.check()
	c.run(t)
}

// testDetachSelectsByID detaches an unsignaled multi-SGE write and a read that share an
// ID. The read that follows them has another ID, and must still fill its buffer.
func testDetachSelectsByID(f *fixture) {
	c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
	write := transfer{op: hw.OpWrite, flags: hw.Unsignaled, local: []extent{{off: 9000, n: 3000}, {off: 0, n: 5000}}, remote: singleExtent(0, 8000)}
	read := newTransfer(hw.OpRead, 15_000, 5000)
	p := c.newBatch(emptySends(1)[0], write, read, newTransfer(hw.OpRead, 25_000, 5000))
	p.sends[1].ID = p.sends[2].ID
	p.postSends()
	f.waitForIdle()
	expectEqual(f, "DetachBuffers of an unknown ID", c.a.qp.DetachBuffers(0), !f.hasQuirk(noDetach))
	p.detachAndRefill(1, transfer{local: append(write.local, read.local...)})
	p.postRecvs()
	p.check()
}
