package hwtest

import (
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
)

func testAllocations(s suite) {
	// A send with invalidate consumes a region's key, so it has no steady state.
	eachOp([]hw.Opcode{hw.OpSend, hw.OpSendImm, hw.OpWrite, hw.OpWriteImm, hw.OpRead, hw.OpCompareSwap, hw.OpFetchAdd},
		func(name string, typ hw.QPType, op hw.Opcode) {
			for _, o := range origins {
				s.test(fmt.Sprintf("%s/%s", name, o), func(f *fixture) { testSteadyState(f.connect(typ), newLayout(o, o), op) })
			}
		})
	s.test("SRQ", func(f *fixture) {
		testSteadyState(f.connectSRQ(hw.RC, f.nodeB.newSRQ(defaultSRQConfig)), defaultLayout, hw.OpSend)
	})
}

func testSteadyState(c *conn, l layout, op hw.Opcode) {
	c.allocateRegions(l, 2*c.largeMessageSize()).warmUp()
	ts := []transfer{newTransfer(op, 0, 8), newTransfer(op, 128, c.largeMessageSize())}
	if !op.IsReadOrAtomic() {
		ts = append(ts, newTransfer(op, 64, 8).withFlags(hw.Inline))
	}
	p := c.newBatch(ts...)
	c.nodeA.stopPoller() // Allocations are counted for the whole process.
	c.nodeB.stopPoller()

	actual := make([]hw.Completion, len(ts))
	var pending int
	done := func() bool {
		c.nodeA.dev.NextEvent()
		c.nodeB.dev.NextEvent()
		for _, cq := range [...]hw.CQ{c.a.cfg.SendCQ, c.b.cfg.RecvCQ} {
			n, err := cq.Poll(actual)
			must(c, err)
			for i := range n {
				must(c, actual[i].Err())
			}
			pending -= n
		}
		return pending == 0
	}
	allocs := testing.AllocsPerRun(100, func() {
		must(c, errorOf(c.b.tryRecv(p.recvs)))
		must(c, errorOf(c.a.qp.PostSend(p.sends)))
		pending = len(p.expectedSends) + len(p.expectedRecvs)
		c.waitUntil("completions", done)
	})
	expectEqual(c, "allocations per batch", allocs, 0)
}
