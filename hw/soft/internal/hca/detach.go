package hca

import (
	"maps"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// DetachBuffers makes the posted request seq independent of the application's memory,
// unless it has completed. See [hw.QP.DetachBuffers].
func (q *QP) DetachBuffers(seq Seq) {
	if q.Transport == nil || int32(seq-q.oldest) < 0 {
		return
	}
	for int32(seq-q.fetched) >= 0 { // The request's doorbell may still be queued.
		if q.readWQEs(q.fetched, q.hca.window.wqes[:1]) == 0 {
			return
		}
	}
	r := q.Reread(seq)
	if r.Status != hw.Success || r.DataLayout == format.InlineData {
		return
	}
	data := make([]byte, r.Length)
	if !r.Op.IsReadOrAtomic() {
		if !r.Gather(data, 0) {
			data = nil
		}
		if transport, ok := q.Transport.(DirectTransport); ok {
			transport.CancelReferences()
		}
	}
	if q.detached == nil {
		q.detached = map[Seq][]byte{}
	}
	q.detached[seq] = data
}

// substituteDetached points the decoded wqes, which start at first, at their private
// buffers. A request whose data could not be copied gets an invalid key.
func (q *QP) substituteDetached(first Seq, wqes []format.WQE) {
	for i := range wqes {
		switch data, ok := q.detached[first+Seq(i)]; {
		case data != nil:
			wqes[i].DataLayout, wqes[i].Inline = format.InlineData, data
		case ok:
			wqes[i].DataLayout, wqes[i].Segment = format.SingleSGE, format.Segment{}
		}
	}
}

// freeDetached drops the private buffers of completed requests.
func (q *QP) freeDetached() {
	maps.DeleteFunc(q.detached, func(seq Seq, _ []byte) bool { return int32(seq-q.oldest) < 0 })
}
