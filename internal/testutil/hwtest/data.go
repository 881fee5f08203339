package hwtest

import (
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

// testEachLayout runs fn as a subtest for each pair of memory origins.
func (s suite) testEachLayout(name string, fn func(*fixture, layout)) {
	for _, a := range origins {
		for _, b := range origins {
			s.test(fmt.Sprintf("%s/%s-%s", name, a, b), func(f *fixture) { fn(f, newLayout(a, b)) })
		}
	}
}

func testSizes(s suite) {
	eachOp(dataOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.testEachLayout(name, func(f *fixture, l layout) {
			c := f.connect(typ)
			mtu := c.mtu()
			var ts []transfer
			for _, n := range []int{
				0, 1, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1001,
				mtu - 1, mtu, mtu + 1, 2 * mtu, 3*mtu + 7, 64 << 10, 1<<20 + 3,
			} {
				if n <= c.maxMessageSize() {
					ts = append(ts, newTransfer(op, 0, n), transfer{op: op, local: singleExtent(3, n), remote: singleExtent(61, n)})
				}
			}
			c.runColdAndWarm(l, oneBatchEach(ts...)...)
		})
	})
	for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead} {
		for _, o := range origins {
			s.test(fmt.Sprintf("64MiB/%v/%s", op, o), func(f *fixture) {
				c := f.connect(hw.RC)
				c.runColdAndWarm(newLayout(allocated, o), oneBatchEach(newTransfer(op, 1, min(64<<20, c.maxMessageSize())))...)
			})
		}
	}
	s.test("minimum MTU", func(f *fixture) {
		c := f.connect(hw.RC, func(a, b *hw.QPAttr) { a.MTU, b.MTU = 256, 256 })
		var ts []transfer
		for _, op := range []hw.Opcode{hw.OpSendImm, hw.OpWriteImm, hw.OpRead} {
			ts = append(ts, newTransfer(op, 0, 255), newTransfer(op, 0, 256), newTransfer(op, 0, 257), newTransfer(op, 0, c.largeMessageSize()))
		}
		c.runColdAndWarm(defaultLayout, oneBatchEach(ts...)...)
	})
	eachOp([]hw.Opcode{hw.OpWrite, hw.OpWriteImm, hw.OpRead}, func(name string, typ hw.QPType, op hw.Opcode) {
		s.testColdAndWarm("empty needs no key/"+name, func(f *fixture) {
			p := f.connect(typ).allocateRegions(defaultLayout, 0).newBatch(transfer{op: op, remote: singleExtent(0, 0)}, transfer{op: hw.OpSend})
			p.sends[0].Remote = hw.Remote{}
			p.run()
		})
	})
}

// scatteredExtents returns extents of the given lengths, with gaps between them, at descending
// offsets and in alternating regions.
func scatteredExtents(lengths ...int) []extent {
	xs := make([]extent, len(lengths))
	off := 0
	for i, n := range slices.Backward(lengths) {
		xs[i] = extent{regionIndex: i % 2, off: off, n: n}
		off += n + hw.GRHSize + 3
	}
	return xs
}

func testSGLists(s suite) {
	mixed := []regionKind{{allocated, hw.FullAccess}, {heap, hw.FullAccess}}
	fast := []regionKind{{allocated, hw.FullAccess}, {allocated, hw.FullAccess}}
	eachOp(dataOps, func(name string, typ hw.QPType, op hw.Opcode) {
		for regions, kinds := range map[string][]regionKind{"mixed": mixed, "alloc": fast} {
			s.test(name+"/"+regions, func(f *fixture) {
				c := f.connect(typ)
				third := c.largeMessageSize() / 3
				var ts []transfer
				for _, shape := range []struct{ gather, scatter []extent }{
					{nil, nil},
					{scatteredExtents(0, 0), scatteredExtents(0)},
					{scatteredExtents(1, 2, 3, 4), scatteredExtents(4, 3, 2, 1)},
					{scatteredExtents(0, 7, 0, 50), scatteredExtents(0, 30, 0, 27)},
					{scatteredExtents(200), scatteredExtents(1, 0, 99, 100)},
					{scatteredExtents(5, 6), scatteredExtents(3, 100, 100)}, // the receive is longer than the message
					{scatteredExtents(third, 1, third-1, 0), scatteredExtents(7, 2*third-7)},
					{scatteredExtents(3 * third), scatteredExtents(third+1, 0, third-1, third)},
					{scatteredExtents(third-5, third, third+5), scatteredExtents(3 * third)},
				} {
					t := transfer{op: op, local: shape.gather, remote: shape.scatter}
					if !op.IsSend() {
						t.remote = singleExtent(5, totalLength(t.local))
					}
					ts = append(ts, t)
				}
				c.runColdAndWarm(layout{kinds, kinds}, oneBatchEach(ts...)...)
			})
		}
	})
}

func testFlags(s suite) {
	eachOp(sendWriteOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test("inline/"+name, func(f *fixture) {
			var ts []transfer
			for _, n := range []int{0, 1, 11, 12, 13, 27, 28, 29, 44, 45, 63, 64, 65, defaultQPSize.Inline - 1, defaultQPSize.Inline} {
				ts = append(ts, newTransfer(op, 1, n).withFlags(hw.Inline))
			}
			ts = append(ts, transfer{op: op, flags: hw.Inline, local: []extent{{off: 90, n: 3}, {}, {off: 7, n: 70}}, remote: singleExtent(0, 73)})
			f.connect(typ).runColdAndWarm(defaultLayout, oneBatchEach(ts...)...)
		})
	})
	s.testColdAndWarm("inline behind a stalled send", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
		c.runWithLateReceives(newTransfer(hw.OpSend, 0, 200).withFlags(hw.Inline), newTransfer(hw.OpWrite, 300, 200).withFlags(hw.Inline))
	})
	eachOp(allOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test("unsignaled/"+name, func(f *fixture) {
			c := f.connect(typ)
			c.runColdAndWarm(defaultLayout, []transfer{
				newTransfer(op, 0, 8).withFlags(hw.Unsignaled),
				newTransfer(op, 128, 100),
				newTransfer(op, 512, 100).withFlags(hw.Unsignaled),
				newTransfer(op, 1024, c.largeMessageSize()).withFlags(hw.Unsignaled),
			})
		})
	})
	for _, fetch := range readAtomicOps {
		s.testEachLayout("fence/"+fetch.String(), func(f *fixture, l layout) {
			var batches [][]transfer
			for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite} {
				for _, n := range []int{8, 300_000} {
					first := newTransfer(fetch, 0, n)
					n := totalLength(first.local)
					batches = append(batches,
						[]transfer{first, {op: op, flags: hw.Fence, local: first.local, remote: singleExtent(n, n)}},  // forwards the fetched data
						[]transfer{first, {op: op, flags: hw.Fence, local: singleExtent(n, n), remote: first.remote}}) // overwrites the fetched data's source
				}
			}
			f.connect(hw.RC).runColdAndWarm(l, batches...)
		})
	}
}

// testOrder posts two requests for the same remote bytes. Different sizes may use different
// paths in the device, but the second request must not overtake the first.
func testOrder(s suite) {
	const long = 200_000
	for _, first := range []hw.Opcode{hw.OpSend, hw.OpWrite} {
		for _, second := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead, hw.OpFetchAdd} {
			s.testEachLayout(fmt.Sprintf("%v then %v", first, second), func(f *fixture, l layout) {
				var batches [][]transfer
				for _, sizes := range [][2]int{{8, 8}, {8, long}, {long, 8}, {long, long}} {
					// Both ranges end at the same offset, because a message's last bytes are
					// written last.
					t := newTransfer(second, 0, sizes[1])
					t.local[0].off, t.remote[0].off = long, long-t.remote[0].n
					batches = append(batches, []transfer{newTransfer(first, long-sizes[0], sizes[0]), t})
				}
				f.connect(hw.RC).runColdAndWarm(l, batches...)
			})
		}
	}
	s.testEachLayout("write then send elsewhere", func(f *fixture, l layout) {
		f.connect(hw.RC).runColdAndWarm(l, []transfer{newTransfer(hw.OpWrite, 8, 1<<20), newTransfer(hw.OpSend, 0, 8)})
	})
	s.test("more reads than the initiator depth", func(f *fixture) {
		c := f.connect(hw.RC, func(a, b *hw.QPAttr) { a.InitiatorDepth, b.ResponderResources = 1, 1 })
		var ts []transfer
		for i := range 20 {
			ts = append(ts, newTransfer(hw.OpRead, i*10_000, 1+i*500))
		}
		c.runColdAndWarm(defaultLayout, ts)
	})
	s.testColdAndWarm("both directions concurrently", func(f *fixture) {
		const n = 2 << 20
		c := f.connect(hw.RC).allocateRegions(newLayout(allocated, heap), 4*n)
		forward := c.newBatch(newTransfer(hw.OpRead, 0, n), newTransfer(hw.OpWrite, n, n))
		reverse := c.reversed().newBatch(newTransfer(hw.OpRead, 2*n, n), newTransfer(hw.OpWrite, 3*n, n))
		forward.postSends()
		reverse.postSends()
		c.a.expectSends(forward.expectedSends...)
		reverse.check()
	})
}

// testLoopback connects two QPs of one device.
func testLoopback(s suite) {
	eachOp(allOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test(name, func(f *fixture) {
			cfg := hw.QPConfig{Type: typ}
			c := exchangeAddresses(f.nodeA.newEndpoint(cfg), f.nodeA.newEndpoint(cfg)).start()
			c.runColdAndWarm(defaultLayout, oneBatchEach(newTransfer(op, 0, 8), newTransfer(op, 8, c.largeMessageSize()))...)
		})
	})
}
