//go:build verbs && cgo

package ibv

// #include <infiniband/verbs.h>
import "C"

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A QP is a queue pair.
type QP struct {
	c   *C.struct_ibv_qp
	typ hw.QPType
}

// QPConfig describes a new QP.
type QPConfig struct {
	Type           hw.QPType
	Size           hw.QPSize
	SendCQ, RecvCQ CQ
	SRQ            SRQ // optional
}

var qpTypes = [...]C.enum_ibv_qp_type{hw.RC: C.IBV_QPT_RC, hw.UC: C.IBV_QPT_UC, hw.UD: C.IBV_QPT_UD}

func (cfg *QPConfig) attr(p PD) C.struct_ibv_qp_init_attr_ex {
	attr := C.struct_ibv_qp_init_attr_ex{
		comp_mask: C.IBV_QP_INIT_ATTR_PD,
		pd:        p.c,
		qp_type:   qpTypes[cfg.Type],
		send_cq:   cfg.SendCQ.c,
		recv_cq:   cfg.RecvCQ.c,
		srq:       cfg.SRQ.c,
		cap: C.struct_ibv_qp_cap{
			max_send_wr:     C.uint32_t(cfg.Size.SendDepth),
			max_send_sge:    C.uint32_t(cfg.Size.SendSGEs),
			max_inline_data: C.uint32_t(cfg.Size.Inline),
		},
	}
	if cfg.SRQ.c == nil {
		attr.cap.max_recv_wr, attr.cap.max_recv_sge = C.uint32_t(cfg.Size.RecvDepth), C.uint32_t(cfg.Size.RecvSGEs)
	}
	return attr
}

// NewQP creates a QP.
func (p PD) NewQP(cfg QPConfig) (QP, error) {
	attr := cfg.attr(p)
	c, err := C.ibv_create_qp_ex(p.c.context, &attr) // With only a PD, this is ibv_create_qp.
	if c == nil {
		return QP{}, errnoOrEINVAL(err)
	}
	return QP{c, cfg.Type}, nil
}

// Num returns the QP's number.
func (q QP) Num() hw.QPN { return hw.QPN(q.c.qp_num) }

// Close destroys the QP.
func (q QP) Close() error { return errorFromCode(C.ibv_destroy_qp(q.c)) }

// QueryState returns the QP's state. hw.State has the same values as ibv_qp_state.
func (q QP) QueryState() (hw.State, error) {
	var attr C.struct_ibv_qp_attr
	var init C.struct_ibv_qp_init_attr
	err := errorFromCode(C.ibv_query_qp(q.c, &attr, C.IBV_QP_STATE, &init))
	return hw.State(attr.qp_state), err
}

// attrMasks holds the attribute mask of each transition from RESET to RTS, by QP type and
// target state.
var attrMasks = [...][hw.StateRTS + 1]C.int{
	hw.RC: {
		hw.StateInit: toInit | C.IBV_QP_ACCESS_FLAGS,
		hw.StateRTR:  toRTR | C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER,
		hw.StateRTS:  C.IBV_QP_SQ_PSN | C.IBV_QP_MAX_QP_RD_ATOMIC | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY,
	},
	hw.UC: {hw.StateInit: toInit | C.IBV_QP_ACCESS_FLAGS, hw.StateRTR: toRTR, hw.StateRTS: C.IBV_QP_SQ_PSN},
	hw.UD: {hw.StateInit: toInit | C.IBV_QP_QKEY, hw.StateRTS: C.IBV_QP_SQ_PSN},
}

const (
	toInit = C.IBV_QP_PORT | C.IBV_QP_PKEY_INDEX
	toRTR  = C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN
)

// Modify calls ibv_modify_qp with the fields of a that the transition requires.
func (q QP) Modify(from, to hw.State, a hw.QPAttr) error {
	mask := C.int(C.IBV_QP_STATE)
	if to < hw.StateRTS || to == hw.StateRTS && from == hw.StateRTR {
		mask |= attrMasks[q.typ][to]
	}
	attr := C.struct_ibv_qp_attr{
		qp_state:           C.enum_ibv_qp_state(to),
		port_num:           C.uint8_t(a.Port),
		pkey_index:         C.uint16_t(a.PKeyIndex),
		qp_access_flags:    C.uint(a.Access & hw.FullAccess &^ hw.LocalWrite),
		qkey:               C.uint32_t(a.QKey),
		ah_attr:            ahAttr(a.Port, a.Path),
		path_mtu:           encodeMTU(a.MTU),
		dest_qp_num:        C.uint32_t(a.DestQPN),
		rq_psn:             C.uint32_t(a.RecvPSN),
		max_dest_rd_atomic: C.uint8_t(a.ResponderResources),
		min_rnr_timer:      C.uint8_t(ibproto.EncodeRNRTimer(a.RNRDelay)),
		sq_psn:             C.uint32_t(a.SendPSN),
		max_rd_atomic:      C.uint8_t(a.InitiatorDepth),
		timeout:            C.uint8_t(ibproto.EncodeTimeout(a.Timeout)),
		retry_cnt:          C.uint8_t(a.Retries),
		rnr_retry:          C.uint8_t(a.RNRRetries),
	}
	return errorFromCode(C.ibv_modify_qp(q.c, &attr, mask))
}

// Attach attaches the QP to a multicast group on an Ethernet port.
func (q QP) Attach(group hw.GID) error {
	return errorFromCode(C.ibv_attach_mcast(q.c, (*C.union_ibv_gid)(&group), 0))
}

// Detach undoes Attach.
func (q QP) Detach(group hw.GID) error {
	return errorFromCode(C.ibv_detach_mcast(q.c, (*C.union_ibv_gid)(&group), 0))
}

// RevokeAccess clears the access flags of a QP in RTS.
func (q QP) RevokeAccess() error {
	attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS}
	return errorFromCode(C.ibv_modify_qp(q.c, &attr, C.IBV_QP_STATE|C.IBV_QP_ACCESS_FLAGS))
}
