package hwtest

import (
	"io"

	"github.com/dpeng/dpeng/hw"
)

// An object is a closable resource, with the calls that must fail after Close.
type object struct {
	io.Closer
	calls func() map[string]error
}

var objects = map[string]func(*node) object{
	"device": func(n *node) object {
		return object{n.dev, func() map[string]error {
			return map[string]error{
				"Port":       errorOf(n.dev.Port(portNum)),
				"Counters":   errorOf(n.dev.Counters(portNum)),
				"Register":   errorOf(n.dev.Register(portNum, hw.PKey(1))),
				"Unregister": n.dev.Unregister(portNum, hw.PKey(1)),
				"NewPD":      errorOf(n.dev.NewPD()),
				"NewCQ":      errorOf(n.dev.NewCQ(1)),
			}
		}}
	},
	"PD": func(n *node) object {
		pd, cq, path := n.otherPD().pd, n.newCQ(1), n.connect(hw.RC).a.attr.Path
		return object{pd, func() map[string]error {
			return map[string]error{
				"Alloc":    errorOf(pd.Alloc(1, 0)),
				"Register": errorOf(pd.Register(make([]byte, 1), 0)),
				"NewQP":    errorOf(pd.NewQP(hw.QPConfig{SendCQ: cq})),
				"NewSRQ":   errorOf(pd.NewSRQ(hw.SRQConfig{})),
				"NewAH":    errorOf(pd.NewAH(portNum, path)),
			}
		}}
	},
	"CQ": func(n *node) object {
		cq := n.newCQ(1)
		return object{cq, func() map[string]error {
			return map[string]error{
				"Poll":  errorOf(cq.Poll(make([]hw.Completion, 1))),
				"Arm":   cq.Arm(false),
				"NewQP": errorOf(n.pd.NewQP(hw.QPConfig{SendCQ: cq})),
			}
		}}
	},
	"QP": func(n *node) object {
		qp := n.connect(hw.RC).a.qp
		return object{qp, func() map[string]error {
			_, _, err := qp.Query()
			return map[string]error{
				"Query":        err,
				"Join":         qp.Join(hw.GID{0xff}),
				"RevokeAccess": qp.RevokeAccess(),
				"Leave":        qp.Leave(hw.GID{0xff}),
				"Modify":       qp.Modify(hw.StateError, hw.QPAttr{}),
				"PostSend":     errorOf(qp.PostSend([]hw.SendWR{{}})),
				"PostRecv":     errorOf(qp.PostRecv([]hw.RecvWR{{}})),
			}
		}}
	},
	"SRQ": func(n *node) object {
		srq, cq := n.newSRQ(defaultSRQConfig), n.newCQ(defaultSRQConfig.Depth)
		must(n, errorOf(srq.PostRecv([]hw.RecvWR{{}})))
		return object{srq, func() map[string]error {
			return map[string]error{
				"PostRecv": errorOf(srq.PostRecv([]hw.RecvWR{{}})),
				"Arm":      srq.Arm(1),
				"NewQP":    errorOf(n.pd.NewQP(hw.QPConfig{SendCQ: cq, SRQ: srq})),
			}
		}}
	},
	"MR": func(n *node) object { return object{Closer: n.newRegion(defaultLayout.a[0], 1)} },
	"AH": func(n *node) object {
		e := n.connect(hw.UD).a
		return object{e.dest.AH, func() map[string]error { return map[string]error{"Modify": e.dest.AH.Modify(e.attr.Path)} }}
	},
}

func testClose(s suite) {
	for name, create := range objects {
		for _, how := range []string{"itself", "with its device"} {
			s.test(name+"/"+how, func(f *fixture) {
				o := create(f.nodeA)
				if how == "itself" {
					must(f, o.Close())
				} else {
					must(f, f.nodeA.dev.Close())
				}
				if o.calls != nil {
					for call, err := range o.calls() {
						f.expectError(call, err, hw.ErrClosed)
					}
				}
				f.expectError("Close again", o.Close(), nil)
			})
		}
	}

	// Each function returns an object and a second object that depends on it.
	for name, create := range map[string]func(*node) (used, user io.Closer){
		"PD/MR":  func(n *node) (_, _ io.Closer) { return n.pd, n.newRegion(defaultLayout.a[0], 1) },
		"PD/QP":  func(n *node) (_, _ io.Closer) { return n.pd, n.newEndpoint(hw.QPConfig{}).qp },
		"PD/SRQ": func(n *node) (_, _ io.Closer) { return n.pd, n.newSRQ(defaultSRQConfig) },
		"PD/AH":  func(n *node) (_, _ io.Closer) { return n.pd, n.newAH(n.connect(hw.RC).a.attr.Path) },
		"send CQ": func(n *node) (_, _ io.Closer) {
			e := n.newEndpoint(hw.QPConfig{})
			return e.cfg.SendCQ, e.qp
		},
		"receive CQ": func(n *node) (_, _ io.Closer) {
			e := n.newEndpoint(hw.QPConfig{})
			return e.cfg.RecvCQ, e.qp
		},
		"SRQ": func(n *node) (_, _ io.Closer) {
			srq := n.newSRQ(defaultSRQConfig)
			return srq, n.newEndpoint(hw.QPConfig{SRQ: srq}).qp
		},
	} {
		s.test("busy/"+name, func(f *fixture) {
			used, user := create(f.nodeA.otherPD())
			f.expectError("Close while in use", used.Close(), hw.ErrBusy)
			must(f, user.Close())
			f.expectError("Close", used.Close(), nil)
		})
	}

	s.test("completions remain after QP.Close", func(f *fixture) {
		p := f.connect(hw.RC).allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSendImm, 0, 10), newTransfer(hw.OpWrite, 100, 10))
		p.postRecvs()
		p.postSends()
		f.waitForIdle()
		must(f, p.a.qp.Close())
		must(f, p.b.qp.Close())
		p.check()
	})
	s.testColdAndWarm("the peer's device", func(f *fixture) {
		c := f.connect(hw.RC, func(a, _ *hw.QPAttr) { a.Timeout /= 4 }).allocateRegions(defaultLayout, 0)
		p := c.newBatch(newTransfer(hw.OpSend, 0, 8).withoutEffect(), newTransfer(hw.OpRead, 0, c.largeMessageSize()).withoutEffect())
		p.postSends()
		must(f, f.nodeB.dev.Close())
		c.a.expectSends(failedCompletions(hw.RetryExceeded, p.expectedSends)...)
		c.a.expectState(hw.StateError)
		c.a.verify()
	})
}
