package hwtest

import (
	"bytes"
	"os"
	"reflect"
	"sync/atomic"

	"github.com/dpeng/dpeng/hw"
)

func testRegions(s suite) {
	s.test("Alloc is zeroed and page-aligned", func(f *fixture) {
		for _, size := range []int{1, 4097, 4097, 1 << 20} {
			mr, err := f.nodeA.pd.Alloc(size, hw.FullAccess)
			must(f, err)
			mem := mr.Bytes()
			expectEqual(f, "length", len(mem), size)
			expectEqual(f, "zero bytes", bytes.Count(mem, []byte{0}), size)
			expectEqual(f, "offset in its page", reflect.ValueOf(mem).Pointer()%uintptr(os.Getpagesize()), 0)
			mem[size-1] = 1 // detected in the next iteration if this memory is reused without zeroing
			must(f, mr.Close())
		}
	})
	s.test("SGE panics out of range", func(f *fixture) {
		mr, err := f.nodeA.pd.Register(make([]byte, 100, 200), 0)
		must(f, err)
		expectEqual(f, "last byte", &mr.SGE(99, 1).Buf[0], &mr.Bytes()[99])
		defer func() { expectEqual(f, "panicked", recover() != nil, true) }()
		mr.SGE(99, 2)
	})
	eachOp(allOps, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test("minimum access/"+name, func(f *fixture) {
			local, remote := hw.Access(0), requiredAccess(op)
			if op.IsReadOrAtomic() {
				local = hw.LocalWrite
			}
			if op != hw.OpRead {
				remote |= hw.LocalWrite
			}
			c := f.connect(typ)
			c.runColdAndWarm(layout{[]regionKind{{allocated, local}}, []regionKind{{allocated, remote}}}, oneBatchEach(newTransfer(op, 0, 8), newTransfer(op, 0, c.largeMessageSize()))...)
		})
	})
	for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead} {
		s.testColdAndWarm("first byte to last/"+op.String(), func(f *fixture) {
			c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
			c.run(newTransfer(op, -guardSize, c.largeMessageSize()+2*guardSize))
		})
	}
	s.test("part of a region registered again", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 100_000)
		whole := c.b.mem[0]
		part, err := f.nodeB.pd.Register(whole.Bytes()[5000:], hw.FullAccess)
		must(f, err)
		c.b.mem[0] = &region{MR: part, owner: f.nodeB, access: hw.FullAccess, model: whole.model[5000:]}
		c.warmUp()
		whole.verify()
		f.expectError("Close", whole.Close(), hw.ErrBusy)
		must(f, part.Close())
		c.b.mem[0] = whole
		c.run(newTransfer(hw.OpWrite, 0, 100_000))
		must(f, whole.Close())
	})
	for _, o := range origins {
		for _, op := range []hw.Opcode{hw.OpWrite, hw.OpRead, hw.OpFetchAdd} {
			name := string(o) + "/" + op.String()
			s.testColdAndWarm("invalidated/"+name, func(f *fixture) { testInvalidated(f, o, op) })
			s.testColdAndWarm("deregistered under load/"+name, func(f *fixture) { testDeregistration(f, o, op) })
		}
	}
}

// testInvalidated uses a key immediately before and after the send that invalidates it.
func testInvalidated(f *fixture, o memoryOrigin, op hw.Opcode) {
	f.requireCaps(hw.CapInvalidate)
	c := f.connect(hw.RC)
	n := c.largeMessageSize()
	c.allocateRegions(layout{defaultLayout.a, []regionKind{{o, revocable.access}}}, 64<<10+n)
	p := c.newBatch(newTransfer(op, 0, n), transfer{op: hw.OpSendInvalidate, flags: hw.Fence}, newTransfer(op, 64<<10, n).withoutEffect())
	key := c.b.mem[0].Remote().RKey
	p.sends[1].Remote.RKey, p.expectedRecvs[0].Imm = key, uint32(key)
	p.expectedSends[2].Status = hw.RemoteAccessError
	p.run()
	must(f, c.b.mem[0].Close())
}

// testDeregistration deregisters a region while a peer accesses it continuously.
func testDeregistration(f *fixture, o memoryOrigin, op hw.Opcode) {
	const size = 1 << 20
	c := f.connect(hw.RC).allocateRegions(newLayout(allocated, o), size)
	target, wr := c.b.mem[0], c.newBatch(newTransfer(op, 0, size)).sends[0]
	var started atomic.Bool
	wait := f.spawnTasks(repeatUntilError(hw.RemoteAccessError, func() error { return c.a.postRepeatedly(wr, &started) }))
	f.waitUntil("traffic", started.Load)
	must(f, target.Deregister())
	if op == hw.OpRead {
		target.verify() // Deregistration preserves the contents.
	}
	target.randomize(guardSize, size)
	wait()
	f.waitForIdle()
	target.verify()
}
