package driver

import (
	"fmt"
	"math"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

var errRecvFull = fmt.Errorf("%w: the receive queue has no free slot until a receive has completed and been polled", hw.ErrQueueFull)

// maxRecvLength is the longest scatter list: a data segment's length has 31 bits.
const maxRecvLength = math.MaxInt32

type recvQueue struct {
	workQueue
	writer format.RecvWriter
	ids    []uint64 // by request number
}

// PostRecv implements [hw.QP].
func (q *QP) PostRecv(wrs []hw.RecvWR) (int, error) {
	r := &q.recv
	r.mu.Lock()
	defer r.mu.Unlock()

	n, err := r.countFreeSlots(len(wrs))
	if n, err = r.reserveCQEntries(checkRecvs(wrs[:n], r.maxSGEs, err)); n > 0 {
		ids, head := r.ids, int(r.head)
		for i := range wrs[:n] {
			ids[(head+i)&(len(ids)-1)] = wrs[i].ID
		}
		r.writer.Post(wrs[:n])
		if r.errorReporter != nil {
			n, err = r.releaseRejected(n, err)
		}
		r.head += uint32(n)
	}
	return n, err
}

// checkRecvs returns the index of the first invalid request in wrs and its error, or
// len(wrs) and err.
func checkRecvs(wrs []hw.RecvWR, maxSGEs int, err error) (int, error) {
	for i := range wrs {
		if sgl := wrs[i].SGL; len(sgl) == 1 && len(sgl[0].Buf) <= maxRecvLength {
			continue
		}
		if _, ok := measureSGL(wrs[i].SGL, maxSGEs, maxRecvLength); !ok {
			return i, newSGLError(wrs[i].SGL, maxSGEs, maxRecvLength)
		}
	}
	return len(wrs), err
}

func isRecvOf(c *hw.Completion, qpn hw.QPN) bool { return c.QPN == qpn && c.Op.IsRecv() }

// retire resolves the leading completions that belong to this queue, at least one, and
// returns their number. It masks their Flags with flags.
func (r *recvQueue) retire(completions []hw.Completion, flags hw.CompletionFlags) int {
	qpn, tail := completions[0].QPN, int(r.tail.Load())
	ids := r.ids[tail&(len(r.ids)-1):]
	completions = completions[:min(len(completions), len(ids))]
	n, totals := 0, recvTotals{}
	for ; n < len(completions) && isRecvOf(&completions[n], qpn); n++ {
		completions[n].ID = ids[n]
		completions[n].Flags &= flags
		totals = totals.with(&completions[n], &r.cq.stats)
	}
	totals.addTo(&r.cq.stats)
	r.tail.StoreRelease(uint32(tail + n))
	return n
}
