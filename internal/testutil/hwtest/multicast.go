package hwtest

import (
	"crypto/rand"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

func testMulticast(s suite) {
	test := func(name string, fn func(c *conn, group hw.GID)) {
		s.test(name, func(f *fixture) {
			f.requireCaps(hw.CapMulticast)
			fn(f.connect(hw.UD).allocateRegions(defaultLayout, 0), f.nodeA.newGroup())
		})
	}
	test("each member gets one copy", testMembers)
	test("Join is idempotent", func(c *conn, group hw.GID) {
		must(c, c.b.qp.Join(group))
		must(c, c.b.qp.Join(group))
		c.a.setMulticastDest(group)
		c.run(newTransfer(hw.OpSend, 0, 100), newTransfer(hw.OpSend, 200, 50))
		must(c, c.b.qp.Leave(group))
		c.expectError("Leave again", c.b.qp.Leave(group), hw.ErrInvalid)
		c.expectMulticastDrop()
	})
	test("another group", func(c *conn, group hw.GID) {
		other := group
		other[12] ^= 1 // For IPv4, both groups have the same MAC address.
		must(c, c.b.qp.Join(other))
		c.a.setMulticastDest(group)
		c.expectMulticastDrop()
	})
	test("wrong Q_Key", func(c *conn, group hw.GID) {
		must(c, c.b.qp.Join(group))
		c.a.setMulticastDest(group)
		c.a.dest.QKey++
		c.expectMulticastDrop()
	})
	test("a reset leaves the group", func(c *conn, group hw.GID) {
		must(c, c.b.qp.Join(group))
		c.restart()
		c.a.setMulticastDest(group)
		c.expectMulticastDrop()
	})
	test("closing a member does not affect the others", func(c *conn, group hw.GID) {
		other := c.connect(hw.UD).b
		must(c, other.qp.Join(group))
		must(c, c.b.qp.Join(group))
		must(c, other.qp.Close())
		c.a.setMulticastDest(group)
		c.run(newTransfer(hw.OpSend, 0, 100))
	})
	test("reply", func(c *conn, group hw.GID) {
		must(c, c.b.qp.Join(group))
		c.a.setMulticastDest(group)
		received, area := c.sendDatagram()
		grh, err := wire.ParseGRHArea(area)
		must(c, err)
		expectEqual(c, "source and destination", [2]hw.GID{grh.SGID, grh.DGID}, [2]hw.GID{c.a.self.GID, group})
		c.replyTo(received, area)
	})
	test("invalid Join", func(c *conn, group hw.GID) {
		c.expectError("a unicast GID", c.a.qp.Join(c.b.self.GID), hw.ErrInvalid)
		c.expectError("an RC QP", c.connect(hw.RC).a.qp.Join(group), hw.ErrInvalid)
		c.expectError("in RESET", c.nodeA.newEndpoint(hw.QPConfig{Type: hw.UD}).qp.Join(group), hw.ErrState)
	})
}

// newGroup returns a random multicast group of the node's IP version.
func (n *node) newGroup() hw.GID {
	group := hw.GID{0xff, 0x12}
	gidIndex, err := n.port.ChooseGID(netip.Addr{})
	must(n, err)
	if wire.AddrOf(n.port.GIDs[gidIndex]).Is4() {
		group = hw.GID{10: 0xff, 0xff, 239}
	}
	must(n, errorOf(rand.Read(group[13:])))
	return group
}

func (e *endpoint) setMulticastDest(group hw.GID) {
	path := e.attr.Path
	path.Global, path.DGID = true, group
	e.dest = &hw.Dest{AH: e.newAH(path), QPN: hw.MulticastQPN, QKey: hw.DefaultQKey}
}

// expectMulticastDrop sends a datagram that b must not receive.
func (c *conn) expectMulticastDrop() {
	c.Helper()
	p := c.newBatch(newTransfer(hw.OpSend, 0, 100).withoutEffect())
	p.postRecvs()
	p.postSends()
	c.waitForIdle()
	p.expectedRecvs = nil
	p.check()
}

// testMembers sends datagrams to four members: two on nodeB and two on nodeA, including the
// sender.
func testMembers(c *conn, group hw.GID) {
	const messageCount, size, slot = 3, 100, hw.GRHSize + 100
	members := []*endpoint{c.a, c.b, c.connect(hw.UD).allocateRegions(defaultLayout, 0).a, c.connect(hw.UD).allocateRegions(defaultLayout, 0).b}
	for _, m := range members {
		must(c, m.qp.Join(group))
		for i := range messageCount + 1 { // The extra receive would catch a duplicate.
			m.postRecv(hw.RecvWR{ID: uint64(i), SGL: m.sgl(singleExtent((messageCount+i)*slot, slot))})
		}
	}
	c.a.setMulticastDest(group)
	var wrs []hw.SendWR
	for i := range messageCount {
		wrs = append(wrs, hw.SendWR{Flags: hw.Unsignaled, SGL: c.a.sgl(singleExtent(i*slot, size)), Dest: c.a.dest})
	}
	c.a.postSend(wrs...)
	c.waitForIdle()
	for _, m := range members {
		var expected []hw.Completion
		var grhs []extent
		for i := range messageCount {
			expected = append(expected, hw.Completion{
				ID: uint64(i), QPN: m.qp.Num(), Op: hw.OpRecv, Len: slot, Flags: hw.HasGRH, SrcQPN: c.a.qp.Num(), SLID: c.a.port.LID,
			})
			grhs = append(grhs, extent{off: (messageCount + i) * slot, n: hw.GRHSize})
			m.scatter(singleExtent((messageCount+i)*slot+hw.GRHSize, size), c.a.gather(singleExtent(i*slot, size)))
		}
		m.expectRecvs(expected...)
		m.syncModel(grhs)
		m.verify()
	}
}
