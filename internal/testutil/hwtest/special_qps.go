package hwtest

import (
	"bytes"

	"github.com/dpeng/dpeng/hw"
)

// madPayload has the size of a management datagram.
var madPayload = bytes.Repeat([]byte("MAD."), 64)

func testSpecialQPs(s suite) {
	for typ, num := range map[hw.QPType]hw.QPN{hw.SMI: hw.SMIQPN, hw.GSI: hw.GSIQPN} {
		s.test(typ.String(), func(f *fixture) {
			c := f.newSpecialPair(typ, typ)
			if typ == hw.SMI && f.nodeA.port.LinkLayer == hw.Ethernet {
				f.expectError("QP0 on Ethernet", hw.Connect(c.a.qp, c.a.attr), hw.ErrInvalid)
				return
			}
			c.start()
			for _, direction := range []*conn{c, c.reversed()} {
				direction.sendMAD(0, num)
				direction.sendMAD(hw.Inline, num)
			}

			second := f.nodeA.newEndpoint(hw.QPConfig{Type: typ})
			f.expectError("a second QP on the port", hw.Connect(second.qp, c.a.attr), hw.ErrBusy)
			must(f, c.a.qp.Close())
			must(f, hw.Connect(second.qp, c.a.attr))
			c.a.qp, c.a.cfg = second.qp, second.cfg
			c.reversed().sendMAD(0, num)
		})
	}
	s.test("UD and QP1", func(f *fixture) {
		c := f.newSpecialPair(hw.UD, hw.GSI).start(func(a, _ *hw.QPAttr) { a.QKey = hw.GSIQKey })
		c.sendMAD(0, c.a.qp.Num())
		c.reversed().sendMAD(0, hw.GSIQPN)

		c.a.dest.QKey = hw.DefaultQKey
		c.expectDrop()
	})
	s.test("QP0 receives only from QP0", func(f *fixture) {
		if f.nodeA.port.LinkLayer == hw.Ethernet {
			f.Skip("Ethernet has no QP0")
		}
		f.newSpecialPair(hw.GSI, hw.SMI).start().expectDrop()
	})
	s.test("partitions", testPartitions)
}

// testPartitions gives the ports the same P_Key at different indexes.
func testPartitions(f *fixture) {
	c := f.newSpecialPair(hw.GSI, hw.GSI).start()
	c.a.dest.PKeyIndex = uint16(len(f.nodeA.port.PKeys))
	n, err := c.a.qp.PostSend([]hw.SendWR{{Dest: c.a.dest}})
	f.expectPosted(n, err, 0, hw.ErrInvalid)
	if f.nodeA.port.LinkLayer != hw.Ethernet {
		return // An application cannot change the P_Key table of an InfiniBand port.
	}
	join := func(n *node, key hw.PKey) uint16 {
		index, err := n.dev.Register(portNum, key)
		must(f, err)
		return uint16(index)
	}
	const shared, onlyOnB, onlyOnA = 0x8001, 0x8002, 0x8003
	join(f.nodeB, onlyOnB)
	c.a.dest.PKeyIndex, c.b.dest.PKeyIndex = join(f.nodeA, shared), join(f.nodeB, shared)
	for _, direction := range []*conn{c, c.reversed()} {
		expectEqual(f, "P_Key index", direction.sendMAD(0, hw.GSIQPN).PKeyIndex, direction.b.dest.PKeyIndex)
	}
	c.a.dest.PKeyIndex = 0
	expectEqual(f, "P_Key index of the default partition", c.sendMAD(0, hw.GSIQPN).PKeyIndex, 0)
	c.a.dest.PKeyIndex = join(f.nodeA, onlyOnA)
	c.expectDrop()
}

// newSpecialPair is like newPair, for datagram QPs of any type.
func (f *fixture) newSpecialPair(a, b hw.QPType) *conn {
	f.requireCaps(hw.CapSpecialQPs)
	c := f.newPair(hw.QPConfig{Type: a}, hw.QPConfig{Type: b})
	for e, peer := range map[*endpoint]*endpoint{c.a: c.b, c.b: c.a} {
		e.dest = &hw.Dest{AH: e.newAH(e.attr.Path), QPN: peer.qp.Num(), QKey: hw.GSIQKey}
		switch peer.cfg.Type {
		case hw.SMI:
			e.dest.QPN, e.dest.QKey = hw.SMIQPN, 0
		case hw.GSI:
			e.dest.QPN = hw.GSIQPN
		default:
		}
	}
	return c
}

// sendMAD sends madPayload, and checks that its source QP number is from.
func (c *conn) sendMAD(flags hw.SendFlags, from hw.QPN) hw.Completion {
	c.Helper()
	actual, payload := c.sendPayload(madPayload, flags)
	expectEqual(c, "payload", string(payload), string(madPayload))
	expectEqual(c, "source and local QP", [2]hw.QPN{actual.SrcQPN, actual.QPN}, [2]hw.QPN{from, c.b.qp.Num()})
	return actual
}

// expectDrop sends a datagram that must not arrive.
func (c *conn) expectDrop() {
	c.Helper()
	c.b.postRecv(hw.RecvWR{})
	must(c, c.a.postAndWait(hw.SendWR{Dest: c.a.dest}))
	c.waitForIdle()
	c.b.expectRecvs()
}
