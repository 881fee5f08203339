//go:build verbs && cgo

package ibv

/*
#cgo nocallback post_send
#include <stdlib.h>
#include <infiniband/verbs.h>

// The members of the union ibv_send_wr.wr, which cgo cannot access.
#define MEMBER(name) typedef __typeof__(((struct ibv_send_wr *)0)->wr.name) wr_##name
MEMBER(rdma);
MEMBER(atomic);
MEMBER(ud);

struct posted { int n, error; };

static struct posted post_send(struct ibv_qp *qp, struct ibv_send_wr *wrs, int n) {
	struct ibv_send_wr *bad = NULL;
	for (int i = 0; i < n; i++)
		wrs[i].next = i + 1 < n ? &wrs[i + 1] : NULL;
	int error = ibv_post_send(qp, wrs, &bad);
	return (struct posted){error && bad ? bad - wrs : n, error};
}
*/
import "C"

import (
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// maxBatch is the maximum number of requests or completions per cgo call.
const maxBatch = 256

// alloc returns n zeroed elements in C memory. Untouched pages use no physical memory.
func alloc[T any](n int) []T {
	var t T
	p := C.calloc(C.size_t(n), C.size_t(unsafe.Sizeof(t)))
	if p == nil {
		panic("out of memory")
	}
	return unsafe.Slice((*T)(p), n)
}

func free[T any](s []T) { C.free(unsafe.Pointer(unsafe.SliceData(s))) }

// A postResult holds the number of requests that the last post rejected, and the cause.
type postResult struct {
	rejectedCount int
	cause         error
}

// Rejected implements driver.PostErrorReporter.
func (r *postResult) Rejected() (int, error) { return r.rejectedCount, r.cause }

func (r *postResult) setRejected(left int, rc C.int) {
	*r = postResult{left, fmt.Errorf("%w: the provider rejected the request: %w", hw.ErrInvalid, errorFromCode(rc))}
}

// An sgeBuffer holds the scatter/gather lists of one batch in C memory.
type sgeBuffer struct {
	sges   []C.struct_ibv_sge
	stride int
}

func newSGEBuffer(batch, stride int) sgeBuffer {
	return sgeBuffer{alloc[C.struct_ibv_sge](batch * stride), stride}
}

// storeList stores the list of request i. It omits empty SGEs, because some adapters interpret
// a length of 0 as 2 GiB.
func (l sgeBuffer) storeList(i int, sgl []hw.SGE) (*C.struct_ibv_sge, C.int) {
	sges, n := l.sges[i*l.stride:], 0
	for _, sge := range sgl {
		if len(sge.Buf) > 0 {
			sges[n] = C.struct_ibv_sge{addr: C.uint64_t(memutil.Addr(sge.Buf)), length: C.uint32_t(len(sge.Buf)), lkey: C.uint32_t(sge.LKey)}
			n++
		}
	}
	return &sges[0], C.int(n)
}

// An AHHolder is an [hw.AH] that is backed by an [AH].
type AHHolder interface {
	// Current returns the handle to send with, or nil after Close.
	Current() *AH
}

// A SendWriter is a [format.SendWriter] that posts through the provider.
type SendWriter struct {
	postResult
	// QKey is the QP's Q_Key. Not every provider substitutes it when the high bit of a
	// request's Q_Key is set.
	QKey uint32

	qp        QP
	wrs       []C.struct_ibv_send_wr
	lists     sgeBuffer
	inline    []byte // copies of inline data, which may be in Go memory
	maxInline int
	held      []*AH // by sequence number; a slot is reused only after its request has completed
}

// NewSendWriter returns a writer for q, which was created with size.
func NewSendWriter(q QP, size hw.QPSize) *SendWriter {
	batch := min(size.SendDepth, maxBatch)
	w := &SendWriter{
		qp:        q,
		wrs:       alloc[C.struct_ibv_send_wr](batch),
		lists:     newSGEBuffer(batch, size.SendSGEs),
		inline:    alloc[byte](batch * size.Inline),
		maxInline: size.Inline,
	}
	if q.typ == hw.UD {
		w.held = make([]*AH, memutil.CeilPow2(size.SendDepth))
	}
	return w
}

// Close frees the writer. Its QP must already be destroyed.
func (w *SendWriter) Close() {
	free(w.wrs)
	free(w.lists.sges)
	free(w.inline)
	for _, ah := range w.held {
		ah.Release()
	}
}

// Seq implements [format.SendWriter].
func (*SendWriter) Seq(tag format.Tag) uint16 { return uint16(tag) }

var errAHClosed = fmt.Errorf("address handle: %w", hw.ErrClosed)

// Post implements [format.SendWriter].
func (w *SendWriter) Post(wrs []hw.SendWR, seq uint16) {
	for w.rejectedCount = 0; len(wrs) > 0 && w.rejectedCount == 0; {
		n := min(len(wrs), len(w.wrs))
		for i := range n {
			if !w.stageRequest(i, &wrs[i], seq+uint16(i)) {
				n, w.postResult = i, postResult{len(wrs) - i, errAHClosed}
				break
			}
		}
		if n == 0 {
			return
		}
		if posted := C.post_send(w.qp.c, &w.wrs[0], C.int(n)); int(posted.n) < n {
			w.setRejected(len(wrs)-int(posted.n), posted.error)
		}
		wrs, seq = wrs[n:], seq+uint16(n)
	}
}

var (
	opcodes = [...]C.enum_ibv_wr_opcode{
		hw.OpSend:           C.IBV_WR_SEND,
		hw.OpSendImm:        C.IBV_WR_SEND_WITH_IMM,
		hw.OpSendInvalidate: C.IBV_WR_SEND_WITH_INV,
		hw.OpWrite:          C.IBV_WR_RDMA_WRITE,
		hw.OpWriteImm:       C.IBV_WR_RDMA_WRITE_WITH_IMM,
		hw.OpRead:           C.IBV_WR_RDMA_READ,
		hw.OpCompareSwap:    C.IBV_WR_ATOMIC_CMP_AND_SWP,
		hw.OpFetchAdd:       C.IBV_WR_ATOMIC_FETCH_AND_ADD,
	}
	// sendFlags maps the four low bits of hw.SendFlags to ibv_send_flags.
	sendFlags = func() (table [16]C.uint) {
		for i := range table {
			table[i] = C.IBV_SEND_SIGNALED
			for hwFlag, verbsFlag := range map[hw.SendFlags]C.uint{
				hw.Unsignaled: C.IBV_SEND_SIGNALED, hw.Inline: C.IBV_SEND_INLINE, hw.Fence: C.IBV_SEND_FENCE, hw.Solicited: C.IBV_SEND_SOLICITED,
			} {
				if hw.SendFlags(i)&hwFlag != 0 {
					table[i] ^= verbsFlag
				}
			}
		}
		return table
	}()
)

// stageRequest converts wr into w.wrs[i]. It returns false if wr's address handle is closed.
func (w *SendWriter) stageRequest(i int, wr *hw.SendWR, seq uint16) bool {
	out := &w.wrs[i]
	out.wr_id, out.opcode, out.send_flags = C.uint64_t(seq), opcodes[wr.Op], sendFlags[wr.Flags%16]
	binary.BigEndian.PutUint32(out.anon0[:], wr.Imm) // imm_data
	if wr.Flags&hw.Inline == 0 {
		out.sg_list, out.num_sge = w.lists.storeList(i, wr.SGL)
	} else {
		data := w.inline[i*w.maxInline:][:0]
		for _, sge := range wr.SGL {
			data = append(data, sge.Buf...)
		}
		out.sg_list, out.num_sge = w.lists.storeList(i, []hw.SGE{{Buf: data}})
	}

	target, addr, rkey := unsafe.Pointer(&out.wr), C.uint64_t(wr.Remote.Addr), C.uint32_t(wr.Remote.RKey)
	switch {
	case w.held != nil:
		return w.setUDAddress((*C.wr_ud)(target), wr.Dest, seq)
	case wr.Op == hw.OpSendInvalidate:
		binary.NativeEndian.PutUint32(out.anon0[:], uint32(rkey)) // invalidate_rkey
	case wr.Op == hw.OpCompareSwap:
		*(*C.wr_atomic)(target) = C.wr_atomic{remote_addr: addr, rkey: rkey, compare_add: C.uint64_t(wr.Compare), swap: C.uint64_t(wr.Operand)}
	case wr.Op == hw.OpFetchAdd:
		*(*C.wr_atomic)(target) = C.wr_atomic{remote_addr: addr, rkey: rkey, compare_add: C.uint64_t(wr.Operand)}
	default:
		*(*C.wr_rdma)(target) = C.wr_rdma{remote_addr: addr, rkey: rkey}
	}
	return true
}

func (w *SendWriter) setUDAddress(ud *C.wr_ud, dest *hw.Dest, seq uint16) bool {
	held := &w.held[int(seq)&(len(w.held)-1)]
	for {
		switch ah := dest.AH.(AHHolder).Current(); {
		case ah == nil:
			return false
		case ah == *held:
		case ah.retain():
			(*held).Release()
			*held = ah
		default:
			continue // A concurrent Modify replaced the handle.
		}
		qkey := dest.QKey
		if qkey>>31 != 0 {
			qkey = w.QKey
		}
		*ud = C.wr_ud{ah: (*held).c, remote_qpn: C.uint32_t(dest.QPN), remote_qkey: C.uint32_t(qkey)}
		return true
	}
}
