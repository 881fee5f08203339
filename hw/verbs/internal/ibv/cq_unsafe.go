//go:build verbs && cgo

package ibv

/*
#cgo nocallback ibv_poll_cq
#include <infiniband/verbs.h>

static struct ibv_cq *create_cq(struct ibv_comp_channel *channel, int depth, uintptr_t num) {
	return ibv_create_cq(channel->context, depth, (void *)num, channel, num % channel->context->num_comp_vectors);
}
*/
import "C"

import (
	"encoding/binary"

	"github.com/dpeng/dpeng/hw"
)

// A CQ is a completion queue.
type CQ struct{ c *C.struct_ibv_cq }

// NewCQ creates a CQ whose events carry num. CQs are spread round-robin over the device's
// completion vectors.
func (x *Context) NewCQ(num uint32, depth int) (CQ, error) {
	c, err := C.create_cq(x.channel, C.int(depth), C.uintptr_t(num))
	if c == nil {
		return CQ{}, errnoOrEINVAL(err)
	}
	return CQ{c}, nil
}

// Close destroys the CQ.
func (c CQ) Close() error { return errorFromCode(C.ibv_destroy_cq(c.c)) }

// A CQReader is a format.CQReader that polls through the provider.
type CQReader struct {
	cq        CQ
	wcs       []C.struct_ibv_wc
	onFailure func()
}

// NewCQReader returns a reader of c. It calls onFailure if ibv_poll_cq or ibv_req_notify_cq
// fails.
func NewCQReader(c CQ, depth int, onFailure func()) *CQReader {
	return &CQReader{c, alloc[C.struct_ibv_wc](min(depth, maxBatch)), onFailure}
}

// Close frees the reader.
func (r *CQReader) Close() { free(r.wcs) }

// Read implements format.CQReader.
func (r *CQReader) Read(dst []hw.Completion) int {
	n := int(C.ibv_poll_cq(r.cq.c, C.int(min(len(dst), len(r.wcs))), &r.wcs[0]))
	if n < 0 {
		r.onFailure()
		return 0
	}
	for i := range n {
		dst[i] = convertCompletion(&r.wcs[i])
	}
	return n
}

var statuses = map[C.enum_ibv_wc_status]hw.Status{
	C.IBV_WC_LOC_LEN_ERR:       hw.LocalLengthError,
	C.IBV_WC_LOC_QP_OP_ERR:     hw.LocalQPOperationError,
	C.IBV_WC_LOC_PROT_ERR:      hw.LocalProtectionError,
	C.IBV_WC_WR_FLUSH_ERR:      hw.Flushed,
	C.IBV_WC_MW_BIND_ERR:       hw.WindowBindError,
	C.IBV_WC_BAD_RESP_ERR:      hw.BadResponse,
	C.IBV_WC_LOC_ACCESS_ERR:    hw.LocalAccessError,
	C.IBV_WC_REM_INV_REQ_ERR:   hw.RemoteInvalidRequest,
	C.IBV_WC_REM_ACCESS_ERR:    hw.RemoteAccessError,
	C.IBV_WC_REM_OP_ERR:        hw.RemoteOperationError,
	C.IBV_WC_RETRY_EXC_ERR:     hw.RetryExceeded,
	C.IBV_WC_RNR_RETRY_EXC_ERR: hw.RNRRetryExceeded,
	C.IBV_WC_REM_ABORT_ERR:     hw.RemoteAbort,
}

func convertCompletion(wc *C.struct_ibv_wc) hw.Completion {
	c := hw.Completion{ID: uint64(uint32(wc.wr_id)), QPN: hw.QPN(wc.qp_num)}
	if wc.wr_id&recvID != 0 {
		c.Op = hw.OpRecv
	}
	if wc.status != C.IBV_WC_SUCCESS {
		var known bool
		if c.Status, known = statuses[wc.status]; !known {
			c.Status = hw.GeneralError
		}
		return c
	}
	if c.Op != hw.OpRecv {
		return c
	}

	c.Len, c.SrcQPN, c.SLID, c.SL = uint32(wc.byte_len), hw.QPN(wc.src_qp), hw.LID(wc.slid), uint8(wc.sl)
	if wc.opcode == C.IBV_WC_RECV_RDMA_WITH_IMM {
		c.Op = hw.OpRecvWriteImm
	}
	if wc.wc_flags&C.IBV_WC_WITH_IMM != 0 {
		c.Flags, c.Imm = hw.HasImm, binary.BigEndian.Uint32(wc.anon0[:]) // imm_data
	} else if wc.wc_flags&C.IBV_WC_WITH_INV != 0 {
		c.Flags, c.Imm = hw.Invalidated, binary.NativeEndian.Uint32(wc.anon0[:]) // invalidated_rkey
	}
	if wc.wc_flags&C.IBV_WC_GRH != 0 {
		c.Flags |= hw.HasGRH
	}
	if wc.wc_flags&C.IBV_WC_IP_CSUM_OK != 0 { // The flag also covers the TCP or UDP checksum.
		c.Flags |= hw.IPCsumOK | hw.L4CsumOK
	}
	return c
}

// Arm implements format.CQReader.
func (r *CQReader) Arm(solicitedOnly bool) {
	var only C.int
	if solicitedOnly {
		only = 1
	}
	if C.ibv_req_notify_cq(r.cq.c, only) != 0 {
		r.onFailure()
	}
}

// RecordEvent implements format.CQReader. The provider counts events itself.
func (*CQReader) RecordEvent() {}
