package hwtest

import (
	"context"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

func testAddresses(s suite) {
	s.test("modify changes the destination", func(f *fixture) {
		c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
		c.run(newTransfer(hw.OpSend, 0, 100))
		ah := c.a.dest.AH
		local := c.a.connectToNewQP(f.nodeA)
		must(f, ah.Modify(local.a.attr.Path))
		f.expectAH(ah, local.a.attr.Path)
		local.a.dest.AH = ah
		local.allocateRegions(defaultLayout, 0).run(newTransfer(hw.OpSend, 0, 100))
	})
	s.test("rejected modify changes nothing", func(f *fixture) {
		c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
		for name, corrupt := range badPaths {
			bad := c.a.attr.Path
			corrupt(f.nodeA, &bad)
			f.expectError(name, c.a.dest.AH.Modify(bad), hw.ErrInvalid)
		}
		f.expectAH(c.a.dest.AH, c.a.attr.Path)
		c.run(newTransfer(hw.OpSend, 0, 100))
	})
	s.test("modify after the post", func(f *fixture) {
		p := f.connect(hw.UD).allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSend, 0, 100))
		p.postRecvs()
		p.postSends()
		must(f, p.a.dest.AH.Modify(p.a.self.PathTo(p.a.self)))
		p.check()
	})
	s.test("modify during posts", testModifyDuringPosts)
	s.test("only Ethernet requires a GRH", func(f *fixture) {
		c := f.newPair(hw.QPConfig{}, hw.QPConfig{})
		c.a.attr.Path.Global = false
		var expected error
		if f.nodeA.port.LinkLayer == hw.Ethernet {
			expected = hw.ErrInvalid
		}
		f.expectError("NewAH", errorOf(f.nodeA.pd.NewAH(portNum, c.a.attr.Path)), expected)
		f.expectError("Connect", hw.Connect(c.a.qp, c.a.attr), expected)
	})
	for name, global := range map[string]bool{"reply": false, "reply to a global path": true} {
		s.test(name, func(f *fixture) {
			c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
			path := c.a.attr.Path
			path.Global = path.Global || global
			must(f, c.a.dest.AH.Modify(path))
			c.replyTo(c.sendDatagram())
		})
	}
}

func (f *fixture) expectAH(ah hw.AH, expected hw.Path) {
	f.Helper()
	port, path := ah.Query()
	expectEqual(f, "port", port, portNum)
	expectEqual(f, "path", path, expected)
}

// connectToNewQP returns a conn from e, a UD QP in RTS, to a new UD QP on n.
func (e *endpoint) connectToNewQP(n *node) *conn {
	c := exchangeAddresses(e, n.newEndpoint(hw.QPConfig{Type: hw.UD}))
	must(e, hw.Connect(c.b.qp, c.b.attr))
	return c
}

// sendDatagram sends one datagram, and returns its receive completion and GRH area.
func (c *conn) sendDatagram() (*hw.Completion, []byte) {
	c.Helper()
	p := c.newBatch(newTransfer(hw.OpSend, 0, 100))
	p.postRecvs()
	p.postSends()
	var actual [1]hw.Completion
	must(c, errorOf(pollAtLeast(c.b.cfg.RecvCQ, actual[:], 1)))
	expectEqual(c, "receive", c.b.normalizeCompletion(actual[0]), c.b.normalizeCompletion(p.expectedRecvs[0]))
	p.expectedRecvs = nil
	p.check()
	return &actual[0], c.b.modelOf(p.grhs[0])
}

// replyTo replies to a datagram, using only its receive completion and GRH area.
func (c *conn) replyTo(received *hw.Completion, area []byte) {
	c.Helper()
	path, err := wire.ReplyPath(&c.b.port, received, area)
	must(c, err)
	expectEqual(c, "the reply has a GRH", path.Global, received.GRH())
	c.b.dest = &hw.Dest{AH: c.b.newAH(path), QPN: received.SrcQPN, QKey: hw.DefaultQKey}
	c.reversed().run(newTransfer(hw.OpSend, 0, 100))
}

// testModifyDuringPosts alternates an address handle between two paths that differ in two
// fields. Each datagram must carry both fields of the same path.
func testModifyDuringPosts(f *fixture) {
	c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
	paths := [2]hw.Path{c.a.attr.Path, c.a.attr.Path}
	for i := range paths {
		paths[i].Global, paths[i].HopLimit, paths[i].TrafficClass = true, uint8(32<<i), uint8(32<<i)
	}
	ah := c.a.dest.AH
	must(f, ah.Modify(paths[0]))
	ctx, stop := context.WithCancel(f.Context())
	defer f.spawnTasks(repeatUntilError(context.Canceled, func() error {
		for _, path := range paths {
			if err := ah.Modify(path); err != nil {
				return err
			}
		}
		return ctx.Err()
	}))()
	defer stop()
	for range 100 {
		_, area := c.sendDatagram()
		grh, err := wire.ParseGRHArea(area)
		must(f, err)
		if f.hasQuirk(usesRouteHopLimit) {
			expectEqual(f, "either traffic class", grh.TrafficClass == 32 || grh.TrafficClass == 64, true)
			continue
		}
		expectEqual(f, "traffic class equal to the hop limit", grh.TrafficClass, grh.HopLimit)
	}
}
