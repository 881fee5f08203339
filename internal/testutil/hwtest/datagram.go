package hwtest

import (
	"encoding/binary"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
)

func testDatagrams(s suite) {
	s.testColdAndWarm("GRH", testGRH)
	s.testColdAndWarm("GRH area over several SGEs", func(f *fixture) {
		p := f.connect(hw.UD).allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSend, 100, 200))
		p.recvs[0].SGL = p.b.sgl([]extent{{off: 100 - hw.GRHSize, n: 17}, {off: 117 - hw.GRHSize, n: 30}, {off: 107, n: 193}})
		p.run()
	})
	s.test("many peers", func(f *fixture) {
		cfg := hw.QPConfig{Type: hw.UD}
		shared := f.connect(hw.UD).b
		for _, n := range []*node{f.nodeA, f.nodeA.otherPD(), f.nodeB} {
			c := exchangeAddresses(n.newEndpoint(cfg), shared)
			must(f, hw.Connect(c.a.qp, c.a.attr))
			c.allocateRegions(defaultLayout, 0).run(newTransfer(hw.OpSend, 0, 100))
			c.reversed().run(newTransfer(hw.OpSendImm, 0, 100))
		}
	})
	s.test("address handle closed after the post", func(f *fixture) {
		p := f.connect(hw.UD).allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSend, 0, 100))
		p.postRecvs()
		p.postSends()
		must(f, p.a.dest.AH.Close())
		p.check()
	})

	const own, other, useOwn = 0x1234, 0x5678, 1 << 31
	for _, tc := range []struct {
		name             string
		receiver, inDest uint32
		arrives          bool
	}{
		{"match", other, other, true},
		{"mismatch", other, other + 1, false},
		{"mismatch although the sender's Q_Key matches", own, other, false},
		{"high bit selects the sender's Q_Key", own, useOwn | other, true},
		{"high bit ignores the rest", other, useOwn | other, false},
	} {
		s.test("Q_Key/"+tc.name, func(f *fixture) {
			c := f.connect(hw.UD, func(a, b *hw.QPAttr) { a.QKey, b.QKey = own, tc.receiver }).allocateRegions(defaultLayout, 0)
			c.a.dest.QKey = tc.receiver
			c.runFirstTo(hw.Dest{AH: c.a.dest.AH, QPN: c.a.dest.QPN, QKey: tc.inDest}, tc.arrives)
		})
	}
	for name, newWrongTarget := range map[string]func(*fixture) *endpoint{
		"closed QP": func(f *fixture) *endpoint {
			e := f.connect(hw.UD).b
			must(f, e.qp.Close())
			return e
		},
		"QP in INIT": func(f *fixture) *endpoint { return f.newPairInState(hw.UD, hw.StateInit).a },
		"RC QP":      func(f *fixture) *endpoint { return f.connect(hw.RC).b },
	} {
		s.test("to a "+name, func(f *fixture) {
			c, e := f.connect(hw.UD).allocateRegions(defaultLayout, 0), newWrongTarget(f)
			_ = errorOf(e.qp.PostRecv([]hw.RecvWR{{}})) // This fails on a closed QP.
			c.runFirstTo(hw.Dest{AH: c.a.newAH(c.a.self.PathTo(e.self)), QPN: e.self.QPN, QKey: hw.DefaultQKey}, false)
			f.waitForIdle()
			e.expectRecvs()
		})
	}
}

// runFirstTo sends one datagram to dest and a second to the peer. If arrives is false, the
// second must consume the first receive.
func (c *conn) runFirstTo(dest hw.Dest, arrives bool) {
	c.Helper()
	first := newTransfer(hw.OpSend, 0, 100)
	first.noEffect = !arrives
	p := c.newBatch(first, newTransfer(hw.OpSend, 200, 50))
	p.sends[0].Dest = &dest
	if !arrives {
		p.recvs, p.expectedRecvs = p.recvs[1:], p.expectedRecvs[1:]
	}
	p.run()
}

func testGRH(f *fixture) {
	const (
		ipv4, udp, bth, deth, icrc = 20, 8, 12, 8, 4
		packet                     = bth + deth + 100 + icrc
		nextIsBTH, nextIsUDP       = 0x1b, 17
	)
	c := f.connect(hw.UD).allocateRegions(defaultLayout, 0)
	path := c.a.attr.Path
	path.Global, path.SL, path.HopLimit, path.TrafficClass, path.FlowLabel = true, 5, 9, 0x28, 0xabcde
	if f.hasQuirk(usesRouteHopLimit) {
		path.HopLimit = 64 // Linux's default
	}
	c.a.dest.AH = c.a.newAH(path)
	c.run(newTransfer(hw.OpSend, 0, 100))

	grh := c.b.modelOf(extent{off: -hw.GRHSize, n: hw.GRHSize})
	src, dst := netip.AddrFrom16(c.a.self.GID), netip.AddrFrom16(c.b.self.GID)
	if src.Is4In6() { // RoCEv2 puts an IPv4 header in the second half.
		ip := grh[20:]
		expectEqual(f, "version and header length", ip[0], 0x45)
		expectEqual(f, "source", netip.AddrFrom4([4]byte(ip[12:])), src.Unmap())
		expectEqual(f, "destination", netip.AddrFrom4([4]byte(ip[16:])), dst.Unmap())
		expectEqual(f, "TOS and TTL", [2]uint8{ip[1], ip[8]}, [2]uint8{path.TrafficClass, path.HopLimit})
		expectEqual(f, "total length", binary.BigEndian.Uint16(ip[2:]), ipv4+udp+packet)
		return
	}
	expectEqual(f, "source GID", netip.AddrFrom16([16]byte(grh[8:])), src)
	expectEqual(f, "destination GID", netip.AddrFrom16([16]byte(grh[24:])), dst)
	expectEqual(f, "version, class and flow label", binary.BigEndian.Uint32(grh), 0x6_28_abcde)
	expectEqual(f, "hop limit", grh[7], path.HopLimit)
	next, length := uint8(nextIsBTH), uint16(packet)
	if c.a.port.LinkLayer == hw.Ethernet && grh[6] == nextIsUDP { // RoCEv2
		next, length = nextIsUDP, udp+packet
	}
	expectEqual(f, "next header", grh[6], next)
	expectEqual(f, "payload length", binary.BigEndian.Uint16(grh[4:]), length)
}
