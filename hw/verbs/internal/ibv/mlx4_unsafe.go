//go:build verbs && cgo

package ibv

/*
#include <infiniband/mlx4dv.h>

#define MAP(kind, TYPE) \
	static int map4_##kind(struct ibv_##kind *in, struct mlx4dv_##kind *out) { \
		return mlx4dv_init_obj(&(struct mlx4dv_obj){.kind = {in, out}}, TYPE); \
	}
MAP(qp, MLX4DV_OBJ_QP)
MAP(srq, MLX4DV_OBJ_SRQ)
MAP(cq, MLX4DV_OBJ_CQ)
*/
import "C"

import (
	"encoding/binary"
	"unsafe"

	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/ring"
)

type (
	mlx4QP  = C.struct_mlx4dv_qp
	mlx4SRQ = C.struct_mlx4dv_srq
	mlx4CQ  = C.struct_mlx4dv_cq
)

// MLX4 is the [Family] of ConnectX to ConnectX-3. It is not an [AHMapper]: the provider
// exposes neither address vectors nor the PD number that they contain.
type MLX4 struct{ mlx4.Format }

// NewQP implements [Family]. Inline receive is disabled by default.
func (MLX4) NewQP(p PD, cfg QPConfig) (QP, error) { return p.NewQP(cfg) }

// MapQP implements [Family].
func (MLX4) MapQP(q QP) (QPRings, error) {
	var dv mlx4QP
	if err := errorFromCode(C.map4_qp(q.c, &dv)); err != nil {
		return QPRings{}, err
	}
	return mlx4QPRings(&dv), nil
}

// mlx4QPRings uses no doorbell lock, because the doorbell is a single uncached store.
func mlx4QPRings(dv *mlx4QP) QPRings {
	r := QPRings{
		Send: mapRing(unsafe.Add(dv.buf.buf, dv.sq.offset), int(dv.sq.wqe_cnt), 1<<dv.sq.wqe_shift, dv.rdb, 0, 0),
		Recv: mapRing(unsafe.Add(dv.buf.buf, dv.rq.offset), int(dv.rq.wqe_cnt), 1<<dv.rq.wqe_shift, dv.rdb, 0, 1),
	}
	r.Send.Num = binary.BigEndian.Uint32(bytesOf(&dv.doorbell_qpn)) >> 8
	r.Send.Doorbell = ring.NewMappedDoorbell(bytesAt(unsafe.Pointer(dv.sdb), 0, 4))
	return r
}

// MapSRQ implements [Family].
func (MLX4) MapSRQ(s SRQ) (format.Ring, error) {
	var dv mlx4SRQ
	if err := errorFromCode(C.map4_srq(s.c, &dv)); err != nil {
		return format.Ring{}, err
	}
	return mlx4SRQRing(&dv)
}

func mlx4SRQRing(dv *mlx4SRQ) (format.Ring, error) {
	if dv.head != 0 {
		return format.Ring{}, errLayout
	}
	return mapRing(dv.buf.buf, int(dv.tail)+1, 1<<dv.wqe_shift, dv.db, 0, 1), nil
}

// MapCQ implements [Family].
func (MLX4) MapCQ(c CQ) (format.Ring, error) {
	dv := mlx4CQ{comp_mask: C.MLX4DV_CQ_MASK_UAR}
	if err := errorFromCode(C.map4_cq(c.c, &dv)); err != nil {
		return format.Ring{}, err
	}
	return mlx4CQRing(&dv)
}

func mlx4CQRing(dv *mlx4CQ) (format.Ring, error) {
	adjacent := unsafe.Add(unsafe.Pointer(dv.set_ci_db), 4) == unsafe.Pointer(dv.arm_db)
	if dv.comp_mask&C.MLX4DV_CQ_MASK_UAR == 0 || !adjacent || dv.arm_sn != 1 {
		return format.Ring{}, errLayout
	}
	r := mapRing(dv.buf.buf, int(dv.cqe_cnt), int(dv.cqe_size), dv.set_ci_db, 0, 2)
	r.Num, r.Doorbell = uint32(dv.cqn), ring.NewMappedDoorbell(bytesAt(dv.cq_uar, C.MLX4_CQ_DOORBELL, 8))
	return r, nil
}
