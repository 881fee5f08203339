package shm

import (
	"encoding/binary"
	"errors"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/memcopy"
	"github.com/dpeng/dpeng/ring"
)

// In direct access the requester copies to or from the responder's region itself. It
// performs the responder's checks against words that the responder keeps in shared memory:
// the QP's grant and the region's [hca.SharedState].
//
// The requester publishes its hazard word and then reads those words. The responder changes
// one of them and then reads the hazard word. So either the copy never starts, or the
// responder sees it and evicts the requester: see evict.go.

// A grant names the requester QP that may access a protection domain, and the allowed
// operations. Zero allows nothing.
type grant uint64

const grantAccessMask = 0xf

func newGrant(responder, requester hw.QPN, pd hca.PD) grant {
	// The grant's index holds the low bits of the responder's number.
	return grant(pd)<<34 | grant(responder/grantCount)<<28 | grant(requester)<<4
}

func (s *side) grantOf(qpn hw.QPN) *ring.Word64 { return ring.At64(s.grants[qpn%grantCount*8:]) }

// publishGrant allows direct access through s, on which a batch with the expected PSN has
// arrived. It returns false if revoking the previous grant failed the QP.
func (c *conn) publishGrant(s *session) bool {
	if c.RevokeGrant(); c.qp.Transport != c {
		return false
	}
	c.grantSession = s
	if qp := c.qp; c.link.tap == nil {
		s.ours.grantOf(qp.Num).Store(uint64(newGrant(qp.Num, qp.Attr.DestQPN, qp.PD) | grant(qp.RemoteAccess())))
	}
	return true
}

// RevokeGrant implements [hca.DirectTransport].
func (c *conn) RevokeGrant() {
	if s := c.grantSession; s != nil {
		c.grantSession = nil
		s.ours.grantOf(c.qp.Num).Store(0)
		if !s.peerClosed {
			c.link.evictPeers([]*session{s}, func(_ *session, h hazard) bool { return h.qpn() == c.qp.Num })
		}
	}
}

// grantedAccess returns the operations that the QP may currently execute on m.
func (c *conn) grantedAccess(s *session, m *importedRegion) hw.Access {
	dest := c.qp.Attr.DestQPN
	g := grant(s.theirs.grantOf(dest).Load())
	if g&^grantAccessMask != newGrant(dest, c.qp.Num, m.pd) || m.state.Live.Load() == 0 {
		return 0
	}
	return hw.Access(g&grantAccessMask) & m.access
}

// isAccessible reports whether the length bytes at addr lie in m and outside privateStripes.
func (m *importedRegion) isAccessible(addr uint64, length uint32, privateStripes uint64) bool {
	return length > 0 && m.Contains(addr, length) && (privateStripes == 0 || privateStripes&m.StripeMask(addr, length) == 0)
}

// findDirectTarget returns the region that r can access directly, or nil.
func (c *conn) findDirectTarget(s *session, r *hca.Request) *importedRegion {
	m := s.findImport(r.Remote.RKey)
	if m == nil || r.Op == hw.OpWriteImm || r.Op.IsAtomic() && r.Remote.Addr%8 != 0 ||
		!m.isAccessible(r.Remote.Addr, r.Length, m.state.PrivateStripes.Load()) || !c.grantedAccess(s, m).Has(hca.RequiredAccess(r.Op)) {
		return nil
	}
	return m
}

// accessDirectly executes, under one hazard, either a batch of whole requests that starts
// with r, or the next part of r. It returns the next request to execute.
func (c *conn) accessDirectly(s *session, m *importedRegion, r *hca.Request, budget *int) *hca.Request {
	qp, privateStripes := c.qp, m.state.PrivateStripes.Load()
	var batch []format.WQE
	if r.Region != nil && c.offset == 0 {
		batch = m.selectBatch(qp.PeekBatch(r), s.ours.targets, privateStripes, budget)
	}
	var part []byte
	if len(batch) == 0 {
		addr, length := r.Remote.Addr+uint64(c.offset), min(r.Length-c.offset, maxBatchBytes)
		if !m.isAccessible(addr, length, privateStripes) {
			return r
		}
		part, s.ours.targets[0] = m.At(addr, length), newTarget(addr-m.Base, length)
		*budget -= len(part)
	}
	targetCount := max(len(batch), 1)
	if r.Op == hw.OpRead {
		targetCount = 0
	}

	s.ours.hazard.Store(uint64(newHazard(m.key, qp.Attr.DestQPN, targetCount)))
	if !c.grantedAccess(s, m).Has(hca.RequiredAccess(r.Op)) || m.state.PrivateStripes.Load() != privateStripes {
		s.ours.hazard.Store(0)
		return r
	}
	var (
		completed int
		ok        bool
	)
	if len(batch) > 0 {
		ok = r.Region.TryAccess(func() { m.copyBatch(batch, r.Region.Span, &completed) })
	} else {
		ok = copyPart(r, part, c.offset)
	}
	if h := hazard(s.ours.hazard.Swap(0)); h.isEviction() {
		if r.Op == hw.OpRead {
			c.discardRead(r, batch, len(part))
			return r
		}
		if qp.Type == hw.RC {
			c.failEvicted(h)
			return nil
		}
	}

	if ok && len(batch) == 0 {
		if c.offset = (c.offset + uint32(len(part))) % r.Length; c.offset == 0 {
			completed = 1
		}
	}
	c.progressed = true
	qp.Advance(completed)
	if qp.Complete(qp.Cursor()); !ok {
		c.offset = 0
		qp.FailSendOnFault()
		return nil
	}
	return qp.Peek()
}

// selectBatch returns the leading requests of batch, which all have one opcode, that m
// allows and that fit budget. It subtracts their bytes from budget, and stores their ranges
// in targets.
func (m *importedRegion) selectBatch(batch []format.WQE, targets []target, privateStripes uint64, budget *int) []format.WQE {
	batch = batch[:min(len(batch), len(targets))]
	if privateStripes != 0 || len(batch) > 0 && batch[0].Op.IsAtomic() {
		batch = m.trimToAlignedAndShared(batch, privateStripes)
	}
	key, span, remaining := m.key, m.Span, *budget
	for i := range batch {
		remote, length := &batch[i].Remote, batch[i].Segment.Len
		if remote.RKey != key || !span.Contains(remote.Addr, length) || int(length) > remaining {
			batch = batch[:i]
			break
		}
		remaining -= int(length)
		targets[i] = newTarget(remote.Addr-span.Base, length)
	}
	*budget = remaining
	return batch
}

// trimToAlignedAndShared cuts batch at the first misaligned atomic or private stripe.
func (m *importedRegion) trimToAlignedAndShared(batch []format.WQE, privateStripes uint64) []format.WQE {
	for i := range batch {
		if w := &batch[i]; w.Op.IsAtomic() && w.Remote.Addr%8 != 0 || !m.isAccessible(w.Remote.Addr, w.Segment.Len, privateStripes) {
			return batch[:i]
		}
	}
	return batch
}

// copyBatch executes the requests of batch. It counts them in completed, which is
// therefore valid after a fault.
func (m *importedRegion) copyBatch(batch []format.WQE, local hca.Span, completed *int) {
	for i := range batch {
		w := &batch[i]
		switch remote, own := m.At(w.Remote.Addr, w.Segment.Len), local.At(w.Segment.Addr, w.Segment.Len); w.Op {
		case hw.OpWrite:
			memcopy.Copy(remote, own)
		case hw.OpRead:
			memcopy.Copy(own, remote)
		default:
			binary.NativeEndian.PutUint64(own, hca.ExecuteAtomic(w.Op, remote, w.Operand, w.Compare))
		}
		ring.MemoryBarrier()
		*completed = i + 1
	}
}

// copyPart executes the part of r at offset, whose remote bytes are part. It returns
// false if r's own memory faulted.
func copyPart(r *hca.Request, part []byte, offset uint32) (ok bool) {
	switch r.Op {
	case hw.OpWrite:
		ok = r.Gather(part, offset)
	case hw.OpRead:
		ok = r.Scatter(part, offset)
	default:
		ok = r.ScatterAtomic(hca.ExecuteAtomic(r.Op, part, r.Operand, r.Compare))
	}
	ring.MemoryBarrier()
	return ok
}

// discardRead zeroes what an evicted read has copied, since the responder may have
// reused that memory. The read is then executed again.
func (c *conn) discardRead(r *hca.Request, batch []format.WQE, partLength int) {
	r.Scatter(make([]byte, partLength), c.offset)
	r.Region.TryAccess(func() {
		for i := range batch {
			clear(r.Region.At(batch[i].Segment.Addr, batch[i].Segment.Len))
		}
	})
}

// failEvicted fails a write or atomic that may have executed in part.
func (c *conn) failEvicted(eviction hazard) {
	if eviction == evictedFromRegion {
		c.qp.FailSend(hw.RemoteAccessError, errors.New("the peer deregistered the region while this process was stopped during the copy"))
	} else {
		c.qp.FailSend(hw.RetryExceeded, errors.New("the peer closed a QP while this process was stopped during the copy"))
	}
}
