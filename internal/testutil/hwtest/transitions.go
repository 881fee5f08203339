package hwtest

import (
	"fmt"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
)

var states = []hw.State{hw.StateReset, hw.StateInit, hw.StateRTR, hw.StateRTS, hw.StateSQD, hw.StateSQE, hw.StateError}

// legalTransitions is the QP state diagram of the InfiniBand specification: an x marks a
// transition that software may request. Only the device moves a QP to SQE.
var legalTransitions = map[hw.State]string{
	// The columns are in the order of the rows.
	hw.StateReset: "xx.....",
	hw.StateInit:  "xxx...x",
	hw.StateRTR:   "x..x..x",
	hw.StateRTS:   "x..xx.x",
	hw.StateSQD:   "x..xx.x",
	hw.StateSQE:   "x..x..x",
	hw.StateError: "x.....x",
}

// eachState calls fn for each state of each type of QP.
func eachState(fn func(name string, typ hw.QPType, state hw.State)) {
	for _, typ := range qpTypes {
		for _, state := range states {
			if typ != hw.RC || state != hw.StateSQE {
				fn(typ.String()+"/"+state.String(), typ, state)
			}
		}
	}
}

// newPairInState returns a connection with a in state and b in RTS.
func (f *fixture) newPairInState(typ hw.QPType, state hw.State) *conn {
	f.Helper()
	c := f.newPair(hw.QPConfig{Type: typ}, hw.QPConfig{Type: typ})
	must(f, hw.Connect(c.b.qp, c.b.attr))
	for next := hw.StateInit; next <= min(state, hw.StateRTS); next++ {
		c.a.modify(next)
	}
	switch state {
	case hw.StateSQD:
		f.requireCaps(hw.CapSQD)
		c.a.modify(state)
		c.a.expectEvents(c.a.event(hw.EventQPDrained))
	case hw.StateSQE:
		if f.hasQuirk(noSQE) {
			f.Skip("the device has no such state")
		}
		p := c.allocateRegions(defaultLayout, 0).newBatch(newTransfer(hw.OpSend, 0, 8).withoutEffect())
		p.sends[0].SGL[0].LKey ^= 0x80
		p.postSends()
		c.a.expectSends(failedCompletions(hw.LocalProtectionError, p.expectedSends)...)
	case hw.StateError:
		c.a.modify(state)
	default:
	}
	c.a.expectState(state)
	return c
}

func testTransitions(s suite) {
	eachState(func(name string, typ hw.QPType, from hw.State) {
		for i, to := range states {
			s.test(name+"/"+to.String(), func(f *fixture) {
				if to == hw.StateSQD {
					f.requireCaps(hw.CapSQD)
				}
				e := f.newPairInState(typ, from).a
				if legalTransitions[from][i] == 'x' {
					e.testLegalTransition(to)
				} else {
					e.testRejectedTransition(to, alterAttributes(e.attr), hw.ErrState)
				}
			})
		}
	})
	testBadAttributes(s)
}

// alterAttributes returns valid attributes that differ from a in every field that the port
// allows.
func alterAttributes(a hw.QPAttr) hw.QPAttr {
	a.Access, a.QKey = hw.RemoteRead, 0x2222
	a.Path.SL, a.MTU, a.DestQPN, a.RecvPSN, a.ResponderResources, a.RNRDelay = 3, 256, a.DestQPN^1, a.RecvPSN^1, 1, time.Millisecond
	a.SendPSN, a.InitiatorDepth, a.Timeout, a.Retries, a.RNRRetries = a.SendPSN^1, 1, 2*time.Second, 2, 3
	return a
}

// attributesUsedBy returns the fields of a that apply in the transition to state to. It omits
// durations, which a device rounds.
func attributesUsedBy(typ hw.QPType, to hw.State, a hw.QPAttr) []any {
	var rc, connected, all []any
	switch to {
	case hw.StateInit:
		connected, all = []any{a.Access}, []any{a.Port, a.PKeyIndex}
		if typ == hw.UD {
			all = append(all, a.QKey)
		}
	case hw.StateRTR:
		rc, connected = []any{a.ResponderResources}, []any{a.Path.DLID, a.Path.SL, a.MTU, a.DestQPN, a.RecvPSN}
	default:
		rc, all = []any{a.InitiatorDepth, a.Retries, a.RNRRetries}, []any{a.SendPSN}
	}
	return map[hw.QPType][]any{hw.RC: slices.Concat(all, connected, rc), hw.UC: slices.Concat(all, connected), hw.UD: all}[typ]
}

// testLegalTransition checks that a transition applies its own attributes and no others.
func (e *endpoint) testLegalTransition(to hw.State) {
	from, before := e.query()
	given := alterAttributes(e.attr)
	must(e, e.qp.Modify(to, given))
	state, after := e.query()
	expectEqual(e, "state", state, to)
	if to == hw.StateReset {
		return
	}
	for _, group := range []hw.State{hw.StateInit, hw.StateRTR, hw.StateRTS} {
		expected := before
		if to == group && (to != hw.StateRTS || from == hw.StateRTR) {
			expected = given
		}
		expectEqual(e, "attributes of "+group.String(),
			fmt.Sprint(attributesUsedBy(e.cfg.Type, group, after)), fmt.Sprint(attributesUsedBy(e.cfg.Type, group, expected)))
	}
}

// testRejectedTransition checks that a transition fails and changes nothing.
func (e *endpoint) testRejectedTransition(to hw.State, attr hw.QPAttr, expected error) {
	e.Helper()
	from, before := e.query()
	e.expectError("Modify", e.qp.Modify(to, attr), expected)
	state, after := e.query()
	expectEqual(e, "state", state, from)
	expectEqual(e, "attributes", after, before)
}

// badPaths holds functions that make the path of a QP or an address handle invalid.
var badPaths = map[string]func(*node, *hw.Path){
	"SL 16":                 func(_ *node, p *hw.Path) { p.SL = 16 },
	"flow label of 21 bits": func(_ *node, p *hw.Path) { p.Global, p.FlowLabel = true, 1<<20 },
	"unused GID index":      func(_ *node, p *hw.Path) { p.Global, p.GIDIndex = true, 255 },
}

func testBadAttributes(s suite) {
	type badAttr struct {
		name     string
		to       hw.State
		expected error
		corrupt  func(*node, *hw.QPAttr)
	}
	cases := []badAttr{
		{"port 0", hw.StateInit, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.Port = 0 }},
		{"port beyond the last", hw.StateInit, hw.ErrInvalid, func(n *node, a *hw.QPAttr) { a.Port = n.info.Ports + 1 }},
		{"P_Key index", hw.StateInit, hw.ErrInvalid, func(n *node, a *hw.QPAttr) { a.PKeyIndex = uint16(len(n.port.PKeys)) }},
		{"unknown access flag", hw.StateInit, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.Access = 1 << 7 }},
		{"MTU 0", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.MTU = 0 }},
		{"MTU 300", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.MTU = 300 }},
		{"MTU 8192", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.MTU = 8192 }},
		{"QPN of 25 bits", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.DestQPN = 1 << 24 }},
		{"receive PSN of 25 bits", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.RecvPSN = 1 << 24 }},
		{"negative responder resources", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.ResponderResources = -1 }},
		{"too many responder resources", hw.StateRTR, hw.ErrLimit, func(n *node, a *hw.QPAttr) { a.ResponderResources = n.info.Limits.MaxRDAtomic + 1 }},
		{"negative RNR delay", hw.StateRTR, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.RNRDelay = -1 }},
		{"send PSN of 25 bits", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.SendPSN = 1 << 24 }},
		{"negative initiator depth", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.InitiatorDepth = -1 }},
		{"too much initiator depth", hw.StateRTS, hw.ErrLimit, func(n *node, a *hw.QPAttr) { a.InitiatorDepth = n.info.Limits.MaxRDAtomic + 1 }},
		{"negative timeout", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.Timeout = -1 }},
		{"-1 retries", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.Retries = -1 }},
		{"8 retries", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.Retries = 8 }},
		{"8 RNR retries", hw.StateRTS, hw.ErrInvalid, func(_ *node, a *hw.QPAttr) { a.RNRRetries = 8 }},
	}
	for name, corrupt := range badPaths {
		cases = append(cases, badAttr{name, hw.StateRTR, hw.ErrInvalid, func(n *node, a *hw.QPAttr) { corrupt(n, &a.Path) }})
	}
	for _, tc := range cases {
		s.test("bad attribute/"+tc.name, func(f *fixture) {
			c := f.newPairInState(hw.RC, tc.to-1)
			attr := alterAttributes(c.a.attr)
			tc.corrupt(f.nodeA, &attr)
			c.a.testRejectedTransition(tc.to, attr, tc.expected)
			for to := tc.to; to <= hw.StateRTS; to++ {
				c.a.modify(to)
			}
			c.run(emptySends(1)...)
		})
	}
}
