package hwtest

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
)

// An invalidPost corrupts a send so that PostSend must reject it.
type invalidPost struct {
	name     string
	typ      hw.QPType
	expected error
	corrupt  func(*conn, *hw.SendWR)
}

func replaceRequest(op hw.Opcode, flags hw.SendFlags, lengths ...int) func(*conn, *hw.SendWR) {
	return func(c *conn, wr *hw.SendWR) {
		wr.Op, wr.Flags, wr.SGL, wr.Remote = op, flags, nil, c.b.remote(extent{})
		for _, n := range lengths {
			wr.SGL = append(wr.SGL, c.a.sgl(singleExtent(0, n))...)
		}
	}
}

func invalidPosts() []invalidPost {
	rs := []invalidPost{
		{"inline read", hw.RC, hw.ErrInvalid, replaceRequest(hw.OpRead, hw.Inline, 8)},
		{"inline atomic", hw.RC, hw.ErrInvalid, replaceRequest(hw.OpFetchAdd, hw.Inline, 8)},
		{"atomic of no bytes", hw.RC, hw.ErrInvalid, replaceRequest(hw.OpFetchAdd, 0)},
		{"atomic of 4 bytes", hw.RC, hw.ErrInvalid, replaceRequest(hw.OpFetchAdd, 0, 4)},
		{"atomic of 16 bytes", hw.RC, hw.ErrInvalid, replaceRequest(hw.OpCompareSwap, 0, 16)},
		{"message too long", hw.RC, hw.ErrLimit, func(c *conn, wr *hw.SendWR) {
			wr.SGL[0].Buf = c.mmap(c.a.info.Limits.MaxMessageSize+1, unix.PROT_NONE)
		}},
		{"no Dest", hw.UD, hw.ErrInvalid, func(_ *conn, wr *hw.SendWR) { wr.Dest = nil }},
		{"no AH", hw.UD, hw.ErrInvalid, func(_ *conn, wr *hw.SendWR) { wr.Dest = &hw.Dest{QPN: wr.Dest.QPN} }},
		{"closed AH", hw.UD, hw.ErrClosed, func(c *conn, wr *hw.SendWR) {
			wr.Dest = &hw.Dest{AH: c.a.newAH(c.a.attr.Path), QPN: wr.Dest.QPN}
			must(c, wr.Dest.AH.Close())
		}},
	}
	for _, typ := range qpTypes {
		rs = append(rs,
			invalidPost{"unknown flag", typ, hw.ErrInvalid, replaceRequest(hw.OpSend, 1<<7, 8)},
			invalidPost{"too many SGEs", typ, hw.ErrLimit, replaceRequest(hw.OpSend, 0, slices.Repeat([]int{1}, defaultQPSize.SendSGEs+1)...)},
			invalidPost{"inline too long", typ, hw.ErrLimit, replaceRequest(hw.OpSend, hw.Inline, defaultQPSize.Inline+1)},
			invalidPost{"inline too long in sum", typ, hw.ErrLimit, replaceRequest(hw.OpSend, hw.Inline, defaultQPSize.Inline, 1)},
		)
		for _, op := range slices.Concat(allOps, []hw.Opcode{hw.OpRecv, hw.OpRecvWriteImm, 255}) {
			if !slices.Contains(opsByType[typ], op) {
				rs = append(rs, invalidPost{op.String(), typ, hw.ErrInvalid, replaceRequest(op, 0, 8)})
			}
		}
	}
	return rs
}

// testRejectedPosts posts an invalid request between two valid ones. The first must be
// accepted, and the last must not be accepted until a second post.
func testRejectedPosts(s suite) {
	for _, r := range invalidPosts() {
		s.test(r.typ.String()+"/"+r.name, func(f *fixture) {
			p := f.connect(r.typ).allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSend, 0, 10), newTransfer(hw.OpSend, 100, 10))
			bad := hw.SendWR{SGL: p.a.sgl(singleExtent(0, 8)), Dest: p.a.dest}
			r.corrupt(p.conn, &bad)
			p.postRecvs()
			n, err := p.a.qp.PostSend([]hw.SendWR{p.sends[0], bad, p.sends[1]})
			f.expectPosted(n, err, 1, r.expected)
			p.a.postSend(p.sends[1])
			p.check()
		})
	}
	for name, connect := range map[string]func(*fixture) *conn{
		"receive": func(f *fixture) *conn { return f.connect(hw.RC) },
		"SRQ":     func(f *fixture) *conn { return f.connectSRQ(hw.RC, f.nodeB.newSRQ(defaultSRQConfig)) },
	} {
		s.test(name+"/too many SGEs", func(f *fixture) {
			p := connect(f).allocateRegions(defaultLayout, 0).newBatch(emptySends(2)...)
			bad := hw.RecvWR{SGL: p.b.sgl(slices.Repeat(singleExtent(0, 1), defaultQPSize.RecvSGEs+1))}
			n, err := p.b.tryRecv([]hw.RecvWR{p.recvs[0], bad, p.recvs[1]})
			f.expectPosted(n, err, 1, hw.ErrLimit)
			p.recvs = p.recvs[1:]
			p.run()
		})
	}
	s.test("receive on a QP with an SRQ", func(f *fixture) {
		n, err := f.connectSRQ(hw.RC, f.nodeB.newSRQ(defaultSRQConfig)).b.qp.PostRecv([]hw.RecvWR{{}})
		f.expectPosted(n, err, 0, hw.ErrInvalid)
	})
}
