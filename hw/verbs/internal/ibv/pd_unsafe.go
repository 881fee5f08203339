//go:build verbs && cgo

package ibv

/*
#include <infiniband/verbs.h>

static struct ibv_mr *reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access) {
	return ibv_reg_mr(pd, (void *)addr, length, access); // a macro
}
*/
import "C"

import (
	"runtime"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A PD is a protection domain.
type PD struct{ c *C.struct_ibv_pd }

// NewPD creates a protection domain.
func (x *Context) NewPD() (PD, error) {
	c, err := C.ibv_alloc_pd(x.c)
	if c == nil {
		return PD{}, errnoOrEINVAL(err)
	}
	return PD{c}, nil
}

// Close deallocates the protection domain.
func (p PD) Close() error { return errorFromCode(C.ibv_dealloc_pd(p.c)) }

// An MR is a memory region.
type MR struct {
	LKey, RKey hw.Key
	c          *C.struct_ibv_mr
	pinner     runtime.Pinner
}

// Register registers mem, and pins it if it is Go memory. The hw.Access flags have the same
// values as ibv_access_flags.
func (p PD) Register(mem []byte, access hw.Access) (*MR, error) {
	m := new(MR)
	m.pinner.Pin(&mem[0])
	c, err := C.reg_mr(p.c, C.uintptr_t(memutil.Addr(mem)), C.size_t(len(mem)), C.uint(access&hw.FullAccess))
	if c == nil {
		m.pinner.Unpin()
		return nil, errnoOrEINVAL(err)
	}
	m.c, m.LKey, m.RKey = c, hw.Key(c.lkey), hw.Key(c.rkey)
	return m, nil
}

// Close deregisters the region.
func (m *MR) Close() error {
	defer m.pinner.Unpin()
	return errorFromCode(C.ibv_dereg_mr(m.c))
}

// An AH is a reference-counted address handle. A provider may read it until every request that
// uses it has completed.
type AH struct {
	c    *C.struct_ibv_ah
	refs atomic.Int32
}

// NewAH creates an address handle with one reference.
func (p PD) NewAH(port int, path hw.Path) (*AH, error) {
	attr := ahAttr(port, path)
	c, err := C.ibv_create_ah(p.c, &attr)
	if c == nil {
		return nil, errnoOrEINVAL(err)
	}
	a := &AH{c: c}
	a.refs.Store(1)
	return a, nil
}

// retain adds a reference. It returns false if the count has already reached 0.
func (a *AH) retain() bool {
	for n := a.refs.Load(); n > 0; n = a.refs.Load() {
		if a.refs.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// Release drops a reference, and destroys the handle with the last one. a may be nil.
func (a *AH) Release() {
	if a != nil && a.refs.Dec() == 0 {
		C.ibv_destroy_ah(a.c) // It fails only if the device was removed.
	}
}

func ahAttr(port int, path hw.Path) C.struct_ibv_ah_attr {
	attr := C.struct_ibv_ah_attr{dlid: C.uint16_t(path.DLID), sl: C.uint8_t(path.SL), port_num: C.uint8_t(port)}
	if path.Global {
		attr.is_global = 1
		attr.grh = C.struct_ibv_global_route{
			dgid:          path.DGID,
			flow_label:    C.uint32_t(path.FlowLabel),
			sgid_index:    C.uint8_t(path.GIDIndex),
			hop_limit:     C.uint8_t(path.HopLimit),
			traffic_class: C.uint8_t(path.TrafficClass),
		}
	}
	return attr
}

func convertAHAttr(attr *C.struct_ibv_ah_attr) hw.Path {
	return hw.Path{
		DLID:         hw.LID(attr.dlid),
		SL:           uint8(attr.sl),
		Global:       attr.is_global != 0,
		GIDIndex:     uint8(attr.grh.sgid_index),
		HopLimit:     uint8(attr.grh.hop_limit),
		TrafficClass: uint8(attr.grh.traffic_class),
		FlowLabel:    uint32(attr.grh.flow_label),
		DGID:         hw.GID(attr.grh.dgid),
	}
}
