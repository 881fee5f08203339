package soak

import (
	"context"
	"time"
)

// runInitiator runs the connection as its initiator. An error means that ctl cannot be
// used for another generation.
func (c *connection) runInitiator(ctx context.Context, ctl *controlConn) (peerShuttingDown bool, err error) {
	local, err := c.open()
	if err != nil {
		c.close()
		c.link.fail(c.addContext(&Failure{Kind: Error, Detail: err.Error()}))
		return false, nil
	}
	ctl.Send(message{Open: &openMessage{c.id, local}})
	reply, err := ctl.Receive(context.Background(), c.replyTimeout())
	switch {
	case err != nil:
		c.close()
		return false, err
	case reply.Open == nil:
		return c.closeAndReport(ctx, ctl, reply.Close)
	}
	c.tryStart(reply.Open.Address)
	return c.closeAndReport(ctx, ctl, c.waitForStop(ctx, ctl, c.node.Stall))
}

// runTarget runs the connection as its target.
func (c *connection) runTarget(ctx context.Context, ctl *controlConn, remote address) error {
	var peerReport *closeReport
	if ctx.Err() == nil {
		local, err := c.open()
		c.withLock(func() { c.failOnError(err) })
		if err == nil && c.tryStart(remote) {
			ctl.Send(message{Open: &openMessage{c.id, local}})
			peerReport = c.waitForStop(ctx, ctl, 2*c.node.Stall) // Let the initiator report a stall first: it knows the request.
		}
	}
	_, err := c.closeAndReport(ctx, ctl, peerReport)
	return err
}

// replyTimeout is how long the peer may take to reply to Open or Close.
func (c *connection) replyTimeout() time.Duration { return 3 * c.node.Stall }

// tryStart starts the connection, and reports whether it succeeded. An error counts as a
// disconnect, because the peer may have just been killed.
func (c *connection) tryStart(remote address) bool {
	err := c.start(remote)
	if err != nil {
		c.withLock(func() {
			c.disconnect = c.addContext(&Failure{Kind: Error, Detail: err.Error()})
			c.stop()
		})
	}
	return err == nil
}

// waitForStop waits until the connection stops, stalls or is closed by the peer, or ctx is
// done. It returns the peer's report if that arrived first.
func (c *connection) waitForStop(ctx context.Context, ctl *controlConn, stall time.Duration) *closeReport {
	// Count ticks instead of elapsed time, so that a pause of this process is not a stall.
	const checksPerTimeout = 8
	ticker := time.NewTicker(max(stall/checksPerTimeout, 1))
	defer ticker.Stop()
	for seen, idleChecks := uint64(0), 0; ; {
		select {
		case <-c.stopped:
			return nil
		case <-ctx.Done():
			return nil
		case m := <-ctl.Messages():
			return m.Close
		case <-ticker.C:
		}
		c.withLock(func() {
			if idleChecks++; c.completionCount != seen {
				seen, idleChecks = c.completionCount, 0
			}
			if q := c.firstBusyTracker(); idleChecks >= checksPerTimeout && q != nil {
				c.fail(q.newFailure(q.completed, Stall, "nothing has completed for %v", stall))
			}
		})
	}
}

// closeAndReport closes the connection, exchanges reports with the peer, and records the
// outcome in the link. peerReport is nil unless it has already arrived.
func (c *connection) closeAndReport(ctx context.Context, ctl *controlConn, peerReport *closeReport) (peerShuttingDown bool, err error) {
	c.close()
	var (
		local  closeReport
		counts Counts
	)
	c.withLock(func() {
		local = closeReport{Failure: c.failure, Disconnect: c.disconnect, ShuttingDown: ctx.Err() != nil, Received: c.aux.received, SequenceLimit: c.aux.sequenceLimit}
		local.DisconnectExpected = local.ShuttingDown || c.role == initiator && c.closeInFlight && c.round.number == c.roundCount-1
		counts = Counts{Flushed: c.flushedCount, Datagrams: c.aux.sent}
	})
	local.LinkFailure = c.link.firstFailure.Load()
	closedEarly := local.DisconnectExpected
	if c.role == target && (local.Disconnect != nil || peerReport != nil && peerReport.Disconnect != nil) {
		local.DisconnectExpected = local.DisconnectExpected || c.node.flaps.explainsDisconnect(c.createdAt)
	}
	ctl.Send(message{Close: &local})
	// The peer's Open may still precede its Close.
	for tries := 0; peerReport == nil && err == nil; tries++ {
		var m message
		if m, err = ctl.Receive(context.Background(), c.replyTimeout()); tries > 1 {
			err = protocol.Violationf("it sent %d messages, expected Close", tries+1)
		}
		peerReport = m.Close
	}
	if err != nil {
		c.link.fail(local.Failure)
		return false, err
	}

	c.link.fail(peerReport.LinkFailure)
	disconnected := local.Disconnect != nil || peerReport.Disconnect != nil
	switch {
	case local.Failure != nil || peerReport.Failure != nil:
		c.link.fail(local.Failure, peerReport.Failure)
	case c.role == target: // The initiator decides: it may learn of a flap after sending its report.
	case disconnected && !local.DisconnectExpected && !peerReport.DisconnectExpected && !c.node.flaps.explainsDisconnect(c.createdAt):
		c.link.fail(local.Disconnect, peerReport.Disconnect)
	case disconnected && !closedEarly && !peerReport.ShuttingDown:
		counts.Broken = 1
	}
	if closedEarly || disconnected || peerReport.ShuttingDown {
		counts.Datagrams = min(counts.Datagrams, peerReport.SequenceLimit) // Later datagrams may still have been in flight.
	}
	counts.Dropped = counts.Datagrams - min(peerReport.Received, counts.Datagrams)
	if c.role == initiator {
		c.link.addCounts(counts, nil)
	}
	return peerReport.ShuttingDown, nil
}
