package hwtest

import (
	"fmt"
	"strings"

	"github.com/dpeng/dpeng/hw"
)

// expectErrorText checks that err is expected and that its text has every substring.
func (f *fixture) expectErrorText(what string, err, expected error, substrings ...string) {
	f.Helper()
	f.expectError(what, err, expected)
	for _, substring := range substrings {
		if !strings.Contains(err.Error(), substring) {
			f.Fatalf("%s: the error is %q, expected it to contain %q", what, err, substring)
		}
	}
}

func formatHex[T hw.Key | hw.QPN](number T) string { return fmt.Sprintf("%#x", number) }

func testCheckSGE(s suite) {
	const size = 1000
	for _, o := range origins {
		s.test(string(o), func(f *fixture) {
			pd, r := f.nodeA.pd, f.nodeA.newRegion(regionKind{o, hw.LocalWrite | hw.RemoteRead}, size)
			all := r.SGE(0, len(r.Bytes()))
			key := formatHex(all.LKey)
			f.expectError("whole region", pd.CheckSGE(all, hw.LocalWrite|hw.RemoteRead), nil)
			f.expectError("last byte", pd.CheckSGE(r.SGE(len(all.Buf)-1, 1), 0), nil)
			f.expectErrorText("missing access flag", pd.CheckSGE(all, hw.RemoteWrite), hw.ErrInvalid, key, hw.RemoteWrite.String())
			f.expectErrorText("other PD", f.nodeA.otherPD().pd.CheckSGE(all, 0), hw.ErrInvalid, key, "not registered")
			f.expectErrorText("no lkey", pd.CheckSGE(hw.SGE{Buf: all.Buf}, 0), hw.ErrInvalid, "not registered")
			f.expectErrorText("other memory", pd.CheckSGE(hw.SGE{Buf: make([]byte, 8), LKey: all.LKey}, 0), hw.ErrInvalid, key, "outside")

			inner, err := pd.Register(all.Buf[guardSize:][:size], 0)
			must(f, err)
			innerKey := inner.SGE(0, 0).LKey
			for what, buf := range map[string][]byte{"one byte before": all.Buf[guardSize-1:][:size], "one byte beyond": all.Buf[guardSize+1:][:size]} {
				f.expectErrorText(what, pd.CheckSGE(hw.SGE{Buf: buf, LKey: innerKey}, 0), hw.ErrInvalid, formatHex(innerKey), "outside")
			}
			innerSGE := inner.SGE(0, size)
			f.expectError("read-only source", pd.CheckSGE(innerSGE, 0), nil)
			f.expectError("read-only destination", pd.CheckSGE(innerSGE, hw.LocalWrite), hw.ErrInvalid)
			must(f, inner.Close())
			f.expectErrorText("closed region", pd.CheckSGE(innerSGE, 0), hw.ErrInvalid, "not registered")
			must(f, r.Deregister())
			f.expectErrorText("deregistered region", pd.CheckSGE(all, 0), hw.ErrInvalid, key, "not registered")
		})
	}
}

// expectCause checks QP.Err, which must also name the QP unless the device reports no cause.
func (e *endpoint) expectCause(expected error, substrings ...string) {
	e.Helper()
	if e.hasQuirk(noErrorCause) {
		e.expectError("Err", e.qp.Err(), nil)
		return
	}
	e.expectErrorText("Err", e.qp.Err(), expected, append(substrings, formatHex(e.qp.Num()))...)
}

func testQPErr(s suite) {
	for name, stop := range flushCalls {
		s.test("nil after "+name, func(f *fixture) {
			c := f.connect(hw.RC)
			c.run(emptySends(1)...)
			f.expectError("Err in RTS", c.a.qp.Err(), nil)
			c.newBatch(emptySends(1)...).postSends()
			must(f, stop(c.a))
			f.expectError("Err", c.a.qp.Err(), nil)
		})
	}
	s.testEachType("unknown lkey", func(f *fixture, typ hw.QPType) {
		c := f.connect(typ).allocateRegions(defaultLayout, 0)
		p := c.newBatch(newTransfer(hw.OpSend, 0, 100).withoutEffect())
		p.sends[0].SGL[0].LKey ^= 0x80
		key := formatHex(p.sends[0].SGL[0].LKey)
		p.postSends()
		c.a.expectSends(failedCompletions(fault{expected: localProtection}.expectedOutcome(f, hw.OpSend).requester, p.expectedSends)...)
		c.a.expectCause(hw.LocalProtectionError, key)
		f.expectError("the peer's Err", c.b.qp.Err(), nil)
		c.restart()
		f.expectError("Err after RESET", c.a.qp.Err(), nil)
	})
	s.testColdAndWarm("unknown rkey", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
		p := c.newBatch(newTransfer(hw.OpWrite, 0, 100).withoutEffect())
		p.sends[0].Remote.RKey ^= 0x80
		key := formatHex(p.sends[0].Remote.RKey)
		p.postSends()
		c.a.expectSends(failedCompletions(hw.RemoteAccessError, p.expectedSends)...)
		f.waitForIdle()
		c.a.expectCause(hw.RemoteAccessError, key, formatHex(c.b.qp.Num()))
		if err := c.b.qp.Err(); f.hasQuirk(noErrorCause) {
			f.expectError("the responder's Err", err, nil)
		} else if err == nil || !strings.Contains(err.Error(), key) {
			f.Fatalf("the responder's Err is %v, expected it to name rkey %s", err, key)
		}
	})
	s.test("short receive", func(f *fixture) {
		c := f.connect(hw.RC).allocateRegions(defaultLayout, 0)
		p := c.newBatch(transfer{op: hw.OpSend, local: singleExtent(0, 200), remote: singleExtent(0, 123)}.withoutEffect())
		p.postRecvs()
		p.postSends()
		expected := fault{expected: shortReceive}.expectedOutcome(f, hw.OpSend)
		c.a.expectSends(failedCompletions(expected.requester, p.expectedSends)...)
		c.b.expectRecvs(failedCompletions(expected.responder, p.expectedRecvs)...)
		c.a.expectCause(expected.requester, "200")
		c.b.expectCause(expected.responder, "123")
	})
	s.test("RNR retries exceeded", func(f *fixture) {
		p := f.connect(hw.RC, func(a, _ *hw.QPAttr) { a.RNRRetries = 1 }).newBatch(emptySends(1)...)
		p.postSends()
		p.a.expectSends(failedCompletions(hw.RNRRetryExceeded, p.expectedSends)...)
		p.a.expectCause(hw.RNRRetryExceeded)
	})
}
