package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memcopy"
)

// An Extent is the byte range [Start, End) within a buffer.
type Extent struct{ Start, End int }

// CopyToRecvs copies up to batchSize messages from source, each into the first SGE of the
// next receive. It stops at a message that needs more SGEs or would fail, which the caller
// passes to BeginRecv and Fill. It returns the number copied, and consumes no receive: the
// caller then calls CompleteRecvs.
func (q *QP) CopyToRecvs(source []byte, messages []Extent) int {
	if q.hasCurrentRecv {
		return 0
	}
	recvs := q.hca.recvs[:q.recvRing.Peek(q.hca.recvs[:len(messages)])]
	for n := 0; n < len(recvs); {
		s := recvs[n].Segment
		region, _ := q.hca.locate(q.recvPD, s.LKey, s.Addr, s.Len, hw.LocalWrite)
		if region == nil {
			return n
		}
		var copiedCount int
		region.TryAccess(func() { copiedCount = region.copyToRecvs(recvs[n:], source, messages[n:]) })
		if copiedCount == 0 {
			return n
		}
		n += copiedCount
	}
	return len(recvs)
}

// copyToRecvs is CopyToRecvs for the leading receives that lie in r. It returns how many it
// filled.
func (r *Region) copyToRecvs(recvs []format.RecvWQE, source []byte, messages []Extent) int {
	messages = messages[:len(recvs)]
	for i, m := range messages {
		s := &recvs[i].Segment
		if s.LKey != r.Key || !r.Contains(s.Addr, s.Len) || m.End-m.Start > int(s.Len) {
			return i
		}
		memcopy.Copy(r.At(s.Addr, s.Len), source[m.Start:m.End])
	}
	return len(recvs)
}

// ClearRecvs zeroes the bytes that CopyToRecvs has just written for messages.
func (q *QP) ClearRecvs(messages []Extent) {
	for i, m := range messages {
		sge := &q.hca.recvs[i].Segment
		region := q.hca.Region(sge.LKey)
		region.TryAccess(func() { clear(region.At(sge.Addr, uint32(m.End-m.Start))) })
	}
}

// CompleteRecvs completes the receives that CopyToRecvs has just filled with messages.
func (q *QP) CompleteRecvs(messages []Extent) {
	completions, recvs := q.RecvCQ.stage(len(messages)), q.hca.recvs[:len(messages)]
	completions = completions[:len(messages)]
	for i, m := range messages {
		c := &completions[i]
		*c = hw.Completion{}
		c.ID, c.QPN, c.Len, c.Op = uint64(recvs[i].Tag), q.Num, uint32(m.End-m.Start), hw.OpRecv
	}
	q.consumeRecvs(len(messages))
}

// ReceiveSingle is CopyToRecvs and CompleteRecvs for one message. It reports whether it
// delivered data.
func (q *QP) ReceiveSingle(data []byte) bool {
	next := q.hca.recvs[:1]
	if q.hasCurrentRecv || q.recvRing.Peek(next) == 0 {
		return false
	}
	s := &next[0].Segment
	region, mem := q.hca.locate(q.recvPD, s.LKey, s.Addr, s.Len, hw.LocalWrite)
	if region == nil || len(data) > len(mem) || !region.Copy(mem, data) {
		return false
	}
	q.consumeRecvs(1)
	q.RecvCQ.stage(1)[0] = hw.Completion{ID: uint64(next[0].Tag), QPN: q.Num, Len: uint32(len(data)), Op: hw.OpRecv}
	return true
}
