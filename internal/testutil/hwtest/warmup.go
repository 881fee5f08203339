package hwtest

import (
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// A device does not report when it has switched a region to its fast path, so a warm-up has
// both a minimum duration and a minimum round count. No test result depends on them.
const (
	warmTime   = 10 * time.Millisecond
	warmRounds = 4
)

// allocateRegions gives both endpoints new regions of at least size bytes, and warms them up
// in a warm test.
func (c *conn) allocateRegions(l layout, size int) *conn {
	c.Helper()
	size = max(size, c.largeMessageSize())
	c.a.replaceRegions(l.a, size)
	c.b.replaceRegions(l.b, size)
	if c.warm {
		c.warmUp()
	}
	return c
}

// warmUp transfers data between the regions with every opcode that their access flags allow.
func (c *conn) warmUp() {
	c.Helper()
	var ts []transfer
	for i := range c.a.mem {
		for _, op := range []hw.Opcode{hw.OpWrite, hw.OpRead, hw.OpFetchAdd, hw.OpSend} {
			if c.allows(op, i) {
				ts = append(ts, newTransfer(op, 0, c.largeMessageSize()).inRegion(i))
			}
		}
	}
	for round, start := 0, time.Now(); round < warmRounds || time.Since(start) < warmTime; round++ {
		for _, t := range ts {
			c.run(t)
		}
		time.Sleep(warmTime / warmRounds / 2) // Lets the device's background work run.
	}
}

// allows reports whether op is permitted between the regions mem[i] of both endpoints.
func (c *conn) allows(op hw.Opcode, i int) bool {
	local, remote := c.a.mem[i].access, c.b.mem[i].access
	switch {
	case !slices.Contains(opsByType[c.typ()], op) || !c.a.info.Caps.Has(opCaps[op]):
		return false
	case op.IsSend():
		return remote.Has(hw.LocalWrite)
	case op.IsReadOrAtomic() && (!local.Has(hw.LocalWrite) || c.a.attr.InitiatorDepth == 0 || c.b.attr.ResponderResources == 0):
		return false
	default:
		return (remote & c.b.attr.Access).Has(requiredAccess(op))
	}
}

// requiredAccess returns the access flag that op requires of the peer's region.
func requiredAccess(op hw.Opcode) hw.Access {
	switch {
	case op.IsSend():
		return hw.LocalWrite
	case op.IsAtomic():
		return hw.RemoteAtomic
	case op == hw.OpRead:
		return hw.RemoteRead
	default:
		return hw.RemoteWrite
	}
}

// runColdAndWarm runs each batch on new regions, and then all batches on warm regions.
func (c *conn) runColdAndWarm(l layout, batches ...[]transfer) {
	c.Helper()
	var size int
	var current []transfer
	defer func() {
		if c.Failed() {
			c.Logf("in the batch %+v", current)
		}
	}()
	for _, current = range batches {
		for _, t := range current {
			for _, x := range slices.Concat(t.local, t.remote) {
				size = max(size, x.off+x.n)
			}
		}
		c.allocateRegions(l, size).run(current...)
	}
	c.Log("passed cold")
	c.warmUp()
	for _, current = range batches {
		c.run(current...)
	}
	c.a.expectEvents()
	c.b.expectEvents()
}

// oneBatchEach returns one batch per transfer.
func oneBatchEach(ts ...transfer) [][]transfer { return slices.Collect(slices.Chunk(ts, 1)) }
