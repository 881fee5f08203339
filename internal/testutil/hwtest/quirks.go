package hwtest

import "github.com/dpeng/dpeng/hw"

// A quirk is a known deviation of a kind of device from the suite. A test then expects the
// deviation, or omits the one check that no longer applies.
type quirk uint16

const (
	// The kernel replaces the hop limit of a RoCEv2 path with that of the IP route.
	usesRouteHopLimit quirk = 1 << iota
	// A send queue of the maximum depth fits only if its WQEs have the minimum size.
	sendDepthLimitedByWQESize
	// QP.Err is always nil.
	noErrorCause
	// QP.DetachBuffers returns false.
	noDetach
	// QP.DetachBuffers may drop the UC messages that the peer has not yet consumed.
	dropsDetachedUC

	// The remaining quirks are those of Soft-RoCE in Linux 6.1.

	// No event is raised when a QP is established, or is failed by its peer.
	noQPEvents
	// A UC or UD QP whose send fails goes to ERROR, not to SQE.
	noSQE
	// An invalid lkey, a missing access flag and a short receive are reported as generic
	// operation errors. A receive that a failed write consumes gets the write's status.
	genericErrorStatus
	// A datagram longer than the MTU succeeds without being sent. The specification requires
	// that (C10-93.1.1); the software HCA reports an error instead.
	dropsLongDatagrams
	// The provider rejects an unaligned atomic when it is posted.
	rejectsUnalignedAtomic
	// With InitiatorDepth 0, a read never completes.
	hangsWithoutInitiatorDepth
	// A UC QP that has no receive for the last packet of a write drops all later messages.
	stallsUCAfterDrop
)

const kernelQuirks = usesRouteHopLimit | noErrorCause | noDetach

var quirks = map[string]quirk{
	"shm":     dropsDetachedUC,
	"rxe":     kernelQuirks | noQPEvents | noSQE | genericErrorStatus | dropsLongDatagrams | rejectsUnalignedAtomic | hangsWithoutInitiatorDepth | stallsUCAfterDrop,
	"adapter": kernelQuirks | sendDepthLimitedByWQESize,
}

func (f *fixture) hasQuirk(q quirk) bool { return f.quirks&q != 0 }

// expectQPEvent checks that the QP raised exactly one event of kind, or none for EventNone.
func (e *endpoint) expectQPEvent(kind hw.EventKind) {
	e.Helper()
	if kind == hw.EventNone || e.hasQuirk(noQPEvents) {
		e.expectEvents()
	} else {
		e.expectEvents(e.event(kind))
	}
}

// expectedOutcome returns the fault's outcome for op on this kind of device.
func (ft fault) expectedOutcome(f *fixture, op hw.Opcode) outcome {
	expected := ft.expected
	if !f.hasQuirk(genericErrorStatus) {
		return expected
	}
	switch outOfBounds := ft.lastByte && expected != shortReceive; {
	case expected == localProtection && !op.IsReadOrAtomic() && !outOfBounds:
		expected.requester = hw.LocalQPOperationError
	case expected == badReceive, expected == shortReceive:
		expected.requester, expected.responder = hw.RemoteOperationError, hw.LocalQPOperationError
	}
	return expected
}

// testQuirk reports whether the device has ft.overridingQuirk, and if so checks the quirk's
// outcome.
func (ft fault) testQuirk(c *conn, bad transfer) bool {
	if !c.hasQuirk(ft.overridingQuirk) {
		return false
	}
	p := c.newBatch(bad)
	ft.injectInto(p, 0)
	switch ft.overridingQuirk {
	case rejectsUnalignedAtomic:
		n, err := c.a.qp.PostSend(p.sends)
		c.expectPosted(n, err, 0, hw.ErrInvalid)
	case dropsLongDatagrams:
		p.expectedSends[0].Len = uint32(len(p.sends[0].SGL[0].Buf))
		p.postRecvs()
		p.postSends()
		c.a.expectSends(p.expectedSends...)
		c.waitForIdle()
		c.b.modify(hw.StateError)
		c.b.expectRecvs(failedCompletions(hw.Flushed, p.expectedRecvs)...)
	default:
		p.postSends()
		c.waitForIdle()
		c.a.expectSends()
		c.a.modify(hw.StateError)
		c.a.expectSends(failedCompletions(hw.Flushed, p.expectedSends)...)
	}
	p.verify()
	return true
}
