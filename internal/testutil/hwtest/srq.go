package hwtest

import (
	"errors"

	"github.com/dpeng/dpeng/hw"
)

var defaultSRQConfig = hw.SRQConfig{Depth: defaultQPSize.RecvDepth, SGEs: defaultQPSize.RecvSGEs}

// connectSRQ returns a connection whose endpoint b receives from srq, which must be no deeper
// than defaultSRQConfig.
func (f *fixture) connectSRQ(typ hw.QPType, srq hw.SRQ) *conn {
	return f.newPair(hw.QPConfig{Type: typ}, hw.QPConfig{Type: typ, SRQ: srq}).start()
}

func testSRQ(s suite) {
	eachOp([]hw.Opcode{hw.OpSend, hw.OpSendImm, hw.OpWriteImm}, func(name string, typ hw.QPType, op hw.Opcode) {
		if typ == hw.UC {
			return
		}
		s.test("data/"+name, func(f *fixture) {
			c := f.connectSRQ(typ, f.nodeB.newSRQ(defaultSRQConfig))
			c.runColdAndWarm(defaultLayout, oneBatchEach(newTransfer(op, 0, 0), newTransfer(op, 1, 33), newTransfer(op, 3, c.largeMessageSize()))...)
		})
	})
	s.testColdAndWarm("shared", func(f *fixture) {
		srq := f.nodeB.newSRQ(defaultSRQConfig)
		var batches []*batch
		for _, typ := range []hw.QPType{hw.RC, hw.UD, hw.RC} {
			c := f.connectSRQ(typ, srq).allocateRegions(defaultLayout, 0)
			batches = append(batches, c.newBatch(newTransfer(hw.OpSend, 0, 10), newTransfer(hw.OpSend, 100, 1000)))
		}
		for _, p := range batches {
			p.postRecvs()
		}
		for _, p := range batches {
			p.postSends()
			p.check()
		}
	})
	s.testColdAndWarm("late receive", func(f *fixture) {
		c := f.connectSRQ(hw.RC, f.nodeB.newSRQ(defaultSRQConfig)).allocateRegions(defaultLayout, 0)
		c.runWithLateReceives(newTransfer(hw.OpSend, 0, c.largeMessageSize()))
	})
	s.test("limit", testSRQLimit)
	s.test("last WQE", func(f *fixture) {
		srq := f.nodeB.newSRQ(defaultSRQConfig)
		failing, other := f.connectSRQ(hw.RC, srq), f.connectSRQ(hw.RC, srq)
		p := other.newBatch(emptySends(3)...)
		p.postRecvs()
		failing.b.modify(hw.StateError)
		f.nodeB.expectEvents(failing.b.event(hw.EventQPLastWQE))
		failing.b.expectRecvs()
		p.postSends()
		p.check()
	})
	s.test("reserves its depth once in a CQ", func(f *fixture) {
		const depth = 8
		cfg := hw.QPConfig{SendCQ: f.nodeB.newCQ(1), RecvCQ: f.nodeB.newCQ(depth - 1), SRQ: f.nodeB.newSRQ(hw.SRQConfig{Depth: depth})}
		if err := errorOf(f.nodeB.pd.NewQP(cfg)); !errors.Is(err, hw.ErrLimit) && !errors.Is(err, hw.ErrQueueFull) {
			f.Fatalf("NewQP on a CQ shallower than its SRQ: the error is %v, expected %v or %v", err, hw.ErrLimit, hw.ErrQueueFull)
		}
		cfg.RecvCQ = f.nodeB.newCQ(depth)
		for range 2 {
			f.newPair(hw.QPConfig{}, cfg).start().run(emptySends(depth)...)
		}
	})
}

func testSRQLimit(f *fixture) {
	srq := f.nodeB.newSRQ(defaultSRQConfig)
	c := f.connectSRQ(hw.RC, srq)
	p := c.newBatch(emptySends(6)...)
	p.postRecvs()
	limit := []hw.Event{{Kind: hw.EventSRQLimit, Num: srq.Num()}}
	for i, step := range []struct {
		arm      int
		expected []hw.Event
	}{
		{arm: 4},                  // 5 receives remain
		{},                        // 4
		{expected: limit},         // 3
		{},                        // 2, and no longer armed
		{arm: 4, expected: limit}, // 1
	} {
		if step.arm > 0 {
			must(f, srq.Arm(step.arm))
		}
		c.a.postSend(p.sends[i])
		c.b.expectRecvs(p.expectedRecvs[i])
		f.nodeB.expectEvents(step.expected...)
	}
}
