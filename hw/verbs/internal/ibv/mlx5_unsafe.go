//go:build verbs && cgo

package ibv

/*
#include <infiniband/mlx5dv.h>

// Each output struct must start zeroed, because its comp_mask is also an input.
#define MAP(kind, TYPE) \
	static int map5_##kind(struct ibv_##kind *in, struct mlx5dv_##kind *out) { \
		return mlx5dv_init_obj(&(struct mlx5dv_obj){.kind = {in, out}}, TYPE); \
	}
MAP(qp, MLX5DV_OBJ_QP)
MAP(srq, MLX5DV_OBJ_SRQ)
MAP(cq, MLX5DV_OBJ_CQ)
MAP(ah, MLX5DV_OBJ_AH)
*/
import "C"

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/internal/spin"
	"github.com/dpeng/dpeng/ring"
)

type (
	mlx5QP  = C.struct_mlx5dv_qp
	mlx5SRQ = C.struct_mlx5dv_srq
	mlx5CQ  = C.struct_mlx5dv_cq
	mlx5AH  = C.struct_mlx5dv_ah
)

// MLX5 is the [Family] and [AHMapper] of one context of ConnectX-4 or later.
type MLX5 struct {
	mlx5.Format
	registers sync.Map // *doorbellRegister by address
}

// NewMLX5 fails if an environment variable enables the provider's WQE signatures.
func NewMLX5() (*MLX5, error) {
	for _, name := range []string{"MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"} {
		if _, set := os.LookupEnv(name); set {
			return nil, fmt.Errorf("%w: the direct path writes no WQE signatures: unset %s", hw.ErrInvalid, name)
		}
	}
	return new(MLX5), nil
}

// NewQP implements [Family]. It disables scatter-to-CQE, which would deliver small messages in
// the CQE instead of the receive buffer.
func (*MLX5) NewQP(p PD, cfg QPConfig) (QP, error) {
	attr := cfg.attr(p)
	c, err := C.mlx5dv_create_qp(p.c.context, &attr, &C.struct_mlx5dv_qp_init_attr{
		comp_mask:    C.MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		create_flags: C.MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	})
	if c == nil {
		return QP{}, errnoOrEINVAL(err)
	}
	return QP{c, cfg.Type}, nil
}

// MapQP implements [Family].
func (m *MLX5) MapQP(q QP) (QPRings, error) {
	var dv mlx5QP
	if err := errorFromCode(C.map5_qp(q.c, &dv)); err != nil {
		return QPRings{}, err
	}
	return m.qpRings(&dv, q.Num()), nil
}

func (m *MLX5) qpRings(dv *mlx5QP, num hw.QPN) QPRings {
	r := QPRings{
		Send: mapRing(dv.sq.buf, int(dv.sq.wqe_cnt), int(dv.sq.stride), dv.dbrec, C.MLX5_SND_DBR, 1),
		Recv: mapRing(dv.rq.buf, int(dv.rq.wqe_cnt), int(dv.rq.stride), dv.dbrec, C.MLX5_RCV_DBR, 1),
	}
	shared, _ := m.registers.LoadOrStore(dv.bf.reg, &doorbellRegister{halves: [2]ring.Doorbell{
		ring.NewMappedDoorbell(bytesAt(dv.bf.reg, 0, 8)),
		ring.NewMappedDoorbell(bytesAt(dv.bf.reg, int(dv.bf.size), 8)),
	}})
	r.Send.Num, r.Send.Doorbell = uint32(num), ring.NewSoftwareDoorbell(shared.(*doorbellRegister).ring)
	return r
}

// A doorbellRegister is a send doorbell that several QPs may share. Stores alternate between
// its two halves, and each store must leave its CPU before the next is made; mu guards next
// and serializes the stores. Besides the release store of the doorbell record, the register's
// fences are the only ones that an mlx5 send ring needs.
type doorbellRegister struct {
	mu     spin.Mutex
	halves [2]ring.Doorbell // identical without BlueFlame
	next   uint8
}

func (r *doorbellRegister) ring(value uint64) {
	r.mu.Lock()
	r.halves[r.next%2].Ring(value)
	r.next++
	r.mu.Unlock()
}

// MapSRQ implements [Family].
func (*MLX5) MapSRQ(s SRQ) (format.Ring, error) {
	var dv mlx5SRQ
	if err := errorFromCode(C.map5_srq(s.c, &dv)); err != nil {
		return format.Ring{}, err
	}
	return mlx5SRQRing(&dv)
}

// mlx5SRQRing excludes the slots beyond dv.tail, which the provider reserves.
func mlx5SRQRing(dv *mlx5SRQ) (format.Ring, error) {
	if dv.head != 0 {
		return format.Ring{}, errLayout
	}
	return mapRing(dv.buf, int(dv.tail)+1, int(dv.stride), dv.dbrec, 0, 1), nil
}

// MapCQ implements [Family].
func (*MLX5) MapCQ(c CQ) (format.Ring, error) {
	var dv mlx5CQ
	if err := errorFromCode(C.map5_cq(c.c, &dv)); err != nil {
		return format.Ring{}, err
	}
	return mlx5CQRing(&dv), nil
}

func mlx5CQRing(dv *mlx5CQ) format.Ring {
	r := mapRing(dv.buf, int(dv.cqe_cnt), int(dv.cqe_size), dv.dbrec, 0, 2)
	r.Num, r.Doorbell = uint32(dv.cqn), ring.NewMappedDoorbell(bytesAt(dv.cq_uar, C.MLX5_CQ_DOORBELL, 8))
	return r
}

// MapAH implements [AHMapper].
func (*MLX5) MapAH(a *AH) (format.AV, error) {
	var dv mlx5AH
	if err := errorFromCode(C.map5_ah(a.c, &dv)); err != nil {
		return format.AV{}, err
	}
	return mlx5Vector(&dv), nil
}

func mlx5Vector(dv *mlx5AH) (av format.AV) {
	copy(bytesOf(&av), bytesAt(unsafe.Pointer(dv.av), 0, C.sizeof_struct_mlx5_wqe_av))
	return av
}
