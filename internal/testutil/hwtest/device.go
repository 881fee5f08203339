package hwtest

import (
	"math"

	"github.com/dpeng/dpeng/hw"
)

func testDevice(s suite) {
	s.test("capabilities", func(f *fixture) { f.requireCaps(allCaps &^ f.optionalCaps) })
	s.test("description", func(f *fixture) {
		info, port := f.nodeA.info, f.nodeA.port
		if info.Name == "" || info.GUID == 0 || info.Ports < 1 {
			f.Errorf("incomplete device %+v", info)
		}
		if port.State != hw.PortActive || !port.MTU.Valid() || len(port.GIDs) == 0 || len(port.PKeys) == 0 {
			f.Errorf("unusable port %+v", port)
		}
		if port.LinkLayer != hw.Ethernet && (port.LinkLayer != hw.InfiniBand || port.LID == 0) {
			f.Errorf("port with link layer %v and LID %d", port.LinkLayer, port.LID)
		}
	})
	s.test("defaults", func(f *fixture) {
		cq := f.nodeA.newCQ(1)
		qp, err := f.nodeA.pd.NewQP(hw.QPConfig{SendCQ: cq})
		must(f, err)
		expectEqual(f, "configuration", qp.Config(), hw.QPConfig{SendCQ: cq, RecvCQ: cq, QPSize: hw.QPSize{}.WithDefaults()})
	})
	s.test("numbers are distinct", func(f *fixture) {
		const n = 100
		qps, cqs := map[hw.QPN]bool{}, map[uint32]bool{}
		for range n {
			e := f.nodeA.newEndpoint(hw.QPConfig{})
			if num := e.qp.Num(); num < 2 || num >= 1<<24 {
				f.Fatalf("QP number %#x is out of range, expected 2 to 0xffffff", num)
			}
			qps[e.qp.Num()], cqs[e.cfg.SendCQ.Num()] = true, true
		}
		expectEqual(f, "distinct QP and CQ numbers", [2]int{len(qps), len(cqs)}, [2]int{n, n})
	})
	s.test("address handle", func(f *fixture) {
		c := f.connect(hw.UD)
		path := c.a.attr.Path
		f.expectAH(c.a.dest.AH, path)
		f.expectError("port 0", errorOf(f.nodeA.pd.NewAH(0, path)), hw.ErrInvalid)
		for name, corrupt := range badPaths {
			bad := path
			corrupt(f.nodeA, &bad)
			f.expectError(name, errorOf(f.nodeA.pd.NewAH(portNum, bad)), hw.ErrInvalid)
		}
	})
	s.test("empty batches", func(f *fixture) {
		p := f.connect(hw.RC).newBatch(emptySends(1)...)
		p.a.postSend()
		p.b.postRecv()
		p.postRecvs()
		p.postSends()
		f.waitForIdle()
		n, err := p.a.cfg.SendCQ.Poll(nil)
		must(f, err)
		expectEqual(f, "completions", n, 0)
		p.check()
	})
	s.test("bad arguments", func(f *fixture) {
		dev, pd, cq := f.nodeA.dev, f.nodeA.pd, f.nodeA.newCQ(1)
		for what, err := range map[string]error{
			"port 0":                            errorOf(dev.Port(0)),
			"port beyond the last":              errorOf(dev.Port(f.nodeA.info.Ports + 1)),
			"CQ of depth 0":                     errorOf(dev.NewCQ(0)),
			"QP without a CQ":                   errorOf(pd.NewQP(hw.QPConfig{})),
			"QP of an unknown type":             errorOf(pd.NewQP(hw.QPConfig{Type: 9, SendCQ: cq})),
			"QP with another device's CQ":       errorOf(pd.NewQP(hw.QPConfig{SendCQ: cq, RecvCQ: f.nodeB.newCQ(1)})),
			"Alloc of 0 bytes":                  errorOf(pd.Alloc(0, 0)),
			"Alloc of -1 bytes":                 errorOf(pd.Alloc(-1, 0)),
			"Register of 0 bytes":               errorOf(pd.Register(nil, 0)),
			"unknown access flag":               errorOf(pd.Alloc(1, 1<<7)),
			"remote-write without local-write":  errorOf(pd.Alloc(1, hw.RemoteWrite)),
			"remote-atomic without local-write": errorOf(pd.Register(make([]byte, 8), hw.RemoteAtomic)),
		} {
			f.expectError(what, err, hw.ErrInvalid)
		}
		if errorOf(pd.Alloc(math.MaxInt, 0)) == nil {
			f.Error("Alloc of more than the address space succeeded")
		}
	})
}

func testLimits(s suite) {
	qp := func(n *node, size hw.QPSize) error {
		return errorOf(n.pd.NewQP(hw.QPConfig{SendCQ: n.newCQ(1), QPSize: size}))
	}
	srq := func(n *node, cfg hw.SRQConfig) error {
		n.requireCaps(hw.CapSRQ)
		return errorOf(n.pd.NewSRQ(cfg))
	}
	depth := func(l hw.Limits) int { return l.QueueDepth }
	sges := func(l hw.Limits) int { return l.SGEs }
	for _, tc := range []struct {
		name   string
		limit  func(hw.Limits) int
		create func(n *node, size int) error
	}{
		{"CQ depth", func(l hw.Limits) int { return l.CQDepth }, func(n *node, v int) error { return errorOf(n.dev.NewCQ(v)) }},
		{"send depth", depth, func(n *node, v int) error { return qp(n, hw.QPSize{SendDepth: v}) }},
		{"receive depth", depth, func(n *node, v int) error { return qp(n, hw.QPSize{RecvDepth: v}) }},
		{"send SGEs", sges, func(n *node, v int) error { return qp(n, hw.QPSize{SendSGEs: v}) }},
		{"receive SGEs", sges, func(n *node, v int) error { return qp(n, hw.QPSize{RecvSGEs: v}) }},
		{"inline", func(l hw.Limits) int { return l.MaxInlineData }, func(n *node, v int) error { return qp(n, hw.QPSize{Inline: v}) }},
		{"SRQ depth", depth, func(n *node, v int) error { return srq(n, hw.SRQConfig{Depth: v}) }},
		{"SRQ SGEs", sges, func(n *node, v int) error { return srq(n, hw.SRQConfig{SGEs: v}) }},
	} {
		s.test(tc.name, func(f *fixture) {
			limit := tc.limit(f.nodeA.info.Limits)
			if tc.name != "send depth" || !f.hasQuirk(sendDepthLimitedByWQESize) {
				f.expectError("at the limit", tc.create(f.nodeA, limit), nil)
			}
			f.expectError("beyond the limit", tc.create(f.nodeA, limit+1), hw.ErrLimit)
			f.expectError("negative", tc.create(f.nodeA, -1), hw.ErrInvalid)
		})
	}
	eachOp([]hw.Opcode{hw.OpSend, hw.OpWrite}, func(name string, typ hw.QPType, op hw.Opcode) {
		s.test("longest requests/"+name, func(f *fixture) {
			limits := f.nodeA.info.Limits
			cfg := hw.QPConfig{Type: typ, SendSGEs: limits.SGEs, RecvSGEs: limits.SGEs, Inline: limits.MaxInlineData}
			c := f.newPair(cfg, cfg).start()
			var entries []extent
			for i := range limits.SGEs {
				entries = append(entries, extent{off: 8 * i, n: 5})
			}
			t := transfer{op: op, local: entries, remote: entries}
			if op == hw.OpWrite {
				t.remote = singleExtent(0, totalLength(entries))
			}
			c.runColdAndWarm(defaultLayout, oneBatchEach(t, newTransfer(op, 0, min(limits.MaxInlineData, c.maxMessageSize())).withFlags(hw.Inline))...)
		})
	})
	s.test("deepest queues", func(f *fixture) {
		n := f.nodeA.info.Limits.QueueDepth
		if f.hasQuirk(sendDepthLimitedByWQESize) {
			n /= 4
		}
		cfg := hw.QPConfig{SendDepth: n, RecvDepth: n}
		f.newPair(cfg, cfg).start().overfill(n, 1)
	})
}
