package hwtest

import "github.com/dpeng/dpeng/hw"

func testWraparound(s suite) {
	s.testEachType("counters", func(f *fixture, typ hw.QPType) { testCounterWrap(f.connect(typ)) })
	s.test("counters/SRQ", func(f *fixture) { testCounterWrap(f.connectSRQ(hw.RC, f.nodeB.newSRQ(defaultSRQConfig))) })
	s.testEachType("depth 1", func(f *fixture, typ hw.QPType) {
		cfg := hw.QPConfig{Type: typ, SendDepth: 1, RecvDepth: 1, Inline: defaultQPSize.Inline}
		c := f.newPair(cfg, cfg).start().allocateRegions(defaultLayout, 0)
		for n := range defaultQPSize.Inline {
			c.run(newTransfer(hw.OpSend, 0, n).withFlags(hw.Inline))
		}
	})
	eachOp(allOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test("PSN/"+name, func(f *fixture) {
			// The PSN wraps after, within and before a message.
			for _, psn := range []hw.PSN{1<<24 - 1, 1<<24 - 2, 1<<24 - 4} {
				c := f.connect(typ, func(a, b *hw.QPAttr) { a.SendPSN, b.RecvPSN = psn, psn })
				n := min(3*c.mtu(), c.maxMessageSize())
				c.allocateRegions(defaultLayout, 5*(n+guardSize))
				var ts []transfer
				for i := range 5 {
					ts = append(ts, newTransfer(op, i*(n+guardSize), max(n*(i%2), 8)))
				}
				c.run(ts...)
			}
		})
	})
}

// testCounterWrap wraps the 16-bit counters of every queue. The WQE sizes vary, so that WQEs
// straddle the end of the ring at every offset.
func testCounterWrap(c *conn) {
	const slot = 512
	c.allocateRegions(defaultLayout, defaultQPSize.SendDepth*slot)
	for total := 0; total < 1<<16+1000; {
		ts := make([]transfer, defaultQPSize.SendDepth-c.rand.IntN(8))
		for i := range ts {
			t := transfer{op: hw.OpSendImm, remote: singleExtent(i*slot, 0)}
			if c.typ() != hw.UD && c.rand.IntN(4) == 0 {
				t.op = hw.OpWriteImm
			}
			if c.rand.IntN(2) == 0 {
				t.flags, t.local = hw.Inline, singleExtent(i*slot, c.rand.IntN(defaultQPSize.Inline+1))
			} else {
				for j := range c.rand.IntN(defaultQPSize.SendSGEs + 1) {
					t.local = append(t.local, extent{off: i*slot + 16*j, n: 1 + j})
				}
			}
			t.remote[0].n = totalLength(t.local)
			ts[i] = t
		}
		c.run(ts...)
		total += len(ts)
	}
}
