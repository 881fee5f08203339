//go:build verbs && cgo

package ibv

/*
#cgo nocallback post_recv
#include <infiniband/verbs.h>

struct received { int n, error; };

static struct received post_recv(struct ibv_qp *qp, struct ibv_srq *srq, struct ibv_recv_wr *wrs, int n) {
	struct ibv_recv_wr *bad = NULL;
	for (int i = 0; i < n; i++)
		wrs[i].next = i + 1 < n ? &wrs[i + 1] : NULL;
	int error = srq ? ibv_post_srq_recv(srq, wrs, &bad) : ibv_post_recv(qp, wrs, &bad);
	return (struct received){error && bad ? bad - wrs : n, error};
}

static struct ibv_srq *create_srq(struct ibv_pd *pd, uintptr_t num, uint32_t depth, uint32_t sges) {
	struct ibv_srq_init_attr attr = {(void *)num, {.max_wr = depth, .max_sge = sges}};
	return ibv_create_srq(pd, &attr);
}
*/
import "C"

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// recvID is the wr_id bit, above the tag, that marks a receive. It is needed because the
// opcode of a failed ibv_wc is undefined.
const recvID = 1 << 32

// A RecvWriter is a [format.RecvWriter] that posts through the provider.
type RecvWriter struct {
	postResult
	qp    QP
	srq   SRQ // used instead of qp if not zero
	wrs   []C.struct_ibv_recv_wr
	lists sgeBuffer
}

// NewRecvWriter returns a writer for q, with depth receives of up to sges SGEs each.
func NewRecvWriter(q QP, depth, sges int) *RecvWriter {
	batch := min(depth, maxBatch)
	return &RecvWriter{qp: q, wrs: alloc[C.struct_ibv_recv_wr](batch), lists: newSGEBuffer(batch, sges)}
}

// Close frees the writer.
func (w *RecvWriter) Close() {
	free(w.wrs)
	free(w.lists.sges)
}

// Post implements [format.RecvWriter].
func (w *RecvWriter) Post(wrs []hw.RecvWR) { w.post(wrs, nil) }

// post posts wrs. If tags is not nil, the requests get its elements, starting with the last.
func (w *RecvWriter) post(wrs []hw.RecvWR, tags []format.Tag) {
	for w.rejectedCount = 0; len(wrs) > 0 && w.rejectedCount == 0; {
		n := min(len(wrs), len(w.wrs))
		for i := range n {
			out := &w.wrs[i]
			out.sg_list, out.num_sge = w.lists.storeList(i, wrs[i].SGL)
			if out.wr_id = recvID; tags != nil {
				out.wr_id |= C.uint64_t(tags[len(tags)-1])
				tags = tags[:len(tags)-1]
			}
		}
		if posted := C.post_recv(w.qp.c, w.srq.c, &w.wrs[0], C.int(n)); int(posted.n) < n {
			w.setRejected(len(wrs)-int(posted.n), posted.error)
		}
		wrs = wrs[n:]
	}
}

// An SRQ is a shared receive queue.
type SRQ struct{ c *C.struct_ibv_srq }

// NewSRQ creates an SRQ whose events carry num.
func (p PD) NewSRQ(num uint32, cfg hw.SRQConfig) (SRQ, error) {
	c, err := C.create_srq(p.c, C.uintptr_t(num), C.uint32_t(cfg.Depth), C.uint32_t(cfg.SGEs))
	if c == nil {
		return SRQ{}, errnoOrEINVAL(err)
	}
	return SRQ{c}, nil
}

// Arm sets the SRQ's limit.
func (s SRQ) Arm(limit int) error {
	return errorFromCode(C.ibv_modify_srq(s.c, &C.struct_ibv_srq_attr{srq_limit: C.uint32_t(limit)}, C.IBV_SRQ_LIMIT))
}

// Close destroys the SRQ.
func (s SRQ) Close() error { return errorFromCode(C.ibv_destroy_srq(s.c)) }

// An SRQWriter is a [format.SRQWriter] that posts through the provider. It has one tag per SRQ
// entry.
type SRQWriter struct {
	*RecvWriter
	unused []format.Tag
}

// NewSRQWriter returns the writer of an SRQ.
func NewSRQWriter(s SRQ, cfg hw.SRQConfig) *SRQWriter {
	w := &SRQWriter{NewRecvWriter(QP{}, cfg.Depth, cfg.SGEs), make([]format.Tag, cfg.Depth)}
	w.srq = s
	for i := range w.unused {
		w.unused[i] = format.Tag(i)
	}
	return w
}

// Post implements [format.SRQWriter].
func (w *SRQWriter) Post(wrs []hw.RecvWR, ids []uint64) {
	for i := range wrs {
		ids[w.unused[len(w.unused)-1-i]] = wrs[i].ID
	}
	w.post(wrs, w.unused)
	w.unused = w.unused[:len(w.unused)-len(wrs)+w.rejectedCount]
}

// Free implements [format.SRQWriter].
func (w *SRQWriter) Free(tag format.Tag) (slot int) {
	w.unused = append(w.unused, tag)
	return int(tag)
}
