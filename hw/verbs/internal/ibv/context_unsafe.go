//go:build verbs && cgo

// Package ibv binds rdma-core to the types of package hw. It is dpeng's only cgo. It validates
// no arguments, leaves locking to its callers, and returns errno values.
//
// SendWriter and RecvWriter convert work requests to ibv_send_wr and ibv_recv_wr in C memory,
// and CQReader converts ibv_wc from C memory, so a batch costs one cgo call that passes no Go
// pointer. For the direct path, a Family maps the provider's rings instead.
package ibv

/*
#cgo LDFLAGS: -libverbs -lrdmacm -libumad -lmlx4 -lmlx5
#include <infiniband/verbs.h>

static int query_port(struct ibv_context *c, uint8_t port, struct ibv_port_attr *attr) {
	return ibv_query_port(c, port, attr); // a macro
}
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"math"
	"math/bits"
	"sync"
	"syscall"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
)

type (
	deviceAttr = C.struct_ibv_device_attr
	gidEntry   = C.struct_ibv_gid_entry
)

// ErrNotListed means that ibv_get_device_list does not return the device.
var ErrNotListed = errors.New("libibverbs does not list the device")

// A Context is an open device with one completion channel.
type Context struct {
	c       *C.struct_ibv_context
	channel *C.struct_ibv_comp_channel
	Attr    DeviceAttr
}

// DeviceAttr is the result of ibv_query_device. Limits.MaxInlineData and Limits.MaxMessageSize
// are not set.
type DeviceAttr struct {
	GUID                   uint64
	Ports                  int
	Limits                 hw.Limits
	SRQ, Atomic, Multicast bool
}

// protectFromFork is needed before Linux 5.12, where copy-on-write after a fork can detach
// registered pages from the parent. Package os/exec does a full fork only for a new user
// namespace.
var protectFromFork = sync.OnceFunc(func() {
	if C.ibv_is_fork_initialized() == C.IBV_FORK_DISABLED {
		C.ibv_fork_init() // It fails only if C code has registered memory already.
	}
})

// Open opens the named device.
func Open(name string) (*Context, error) {
	protectFromFork()
	var n C.int
	list, err := C.ibv_get_device_list(&n)
	if list == nil {
		return nil, errnoOrEINVAL(err)
	}
	defer C.ibv_free_device_list(list)
	for _, device := range unsafe.Slice(list, n) {
		if C.GoString(C.ibv_get_device_name(device)) == name {
			return open(device)
		}
	}
	return nil, ErrNotListed
}

func open(device *C.struct_ibv_device) (*Context, error) {
	c, err := C.ibv_open_device(device)
	if c == nil {
		return nil, errnoOrEINVAL(err)
	}
	x := &Context{c: c}
	if x.channel, err = C.ibv_create_comp_channel(c); x.channel == nil {
		C.ibv_close_device(c)
		return nil, errnoOrEINVAL(err)
	}
	var a deviceAttr
	if err := errorFromCode(C.ibv_query_device(c, &a)); err != nil {
		return nil, errors.Join(err, x.Close())
	}
	x.Attr = convertDeviceAttr(&a)
	return x, nil
}

// convertDeviceAttr sets each limit to the minimum over all queue types and opcodes.
func convertDeviceAttr(a *deviceAttr) DeviceAttr {
	attr := DeviceAttr{
		GUID:  binary.BigEndian.Uint64(bytesOf(&a.node_guid)),
		Ports: int(a.phys_port_cnt),
		Limits: hw.Limits{
			QPs:         int(a.max_qp),
			CQs:         int(a.max_cq),
			MRs:         int(a.max_mr),
			QueueDepth:  int(a.max_qp_wr),
			CQDepth:     int(a.max_cqe),
			SGEs:        int(a.max_sge),
			MaxRDAtomic: int(min(a.max_qp_rd_atom, a.max_qp_init_rd_atom)),
		},
		SRQ:       a.max_srq > 0,
		Atomic:    a.atomic_cap != C.IBV_ATOMIC_NONE,
		Multicast: a.max_mcast_grp > 0,
	}
	limits := &attr.Limits
	if a.max_sge_rd > 0 {
		limits.SGEs = min(limits.SGEs, int(a.max_sge_rd))
	}
	if attr.SRQ {
		limits.QueueDepth, limits.SGEs = min(limits.QueueDepth, int(a.max_srq_wr)), min(limits.SGEs, int(a.max_srq_sge))
	}
	return attr
}

// Close closes the device. The kernel frees its remaining objects.
func (x *Context) Close() error {
	err := errorFromCode(C.ibv_destroy_comp_channel(x.channel))
	if err != nil { // A CQ could not be destroyed, because the device was removed.
		err = syscall.Close(int(x.channel.fd))
	}
	C.ibv_close_device(x.c)
	return err
}

// A Port is the result of ibv_query_port, with the GID and P_Key tables.
type Port struct {
	hw.PortInfo
	MaxMessage  int
	GRHRequired bool
}

// QueryPort queries port num. The result includes the GIDs of all network namespaces.
func (x *Context) QueryPort(num int) (Port, error) {
	var a C.struct_ibv_port_attr
	if err := errorFromCode(C.query_port(x.c, C.uint8_t(num), &a)); err != nil {
		return Port{}, err
	}
	p := Port{
		State:       hw.PortState(min(max(a.state, C.IBV_PORT_DOWN), C.IBV_PORT_ACTIVE)),
		LinkLayer:   hw.InfiniBand,
		MTU:         decodeMTU(a.active_mtu),
		LID:         hw.LID(a.lid),
		MaxMessage:  int(a.max_msg_sz),
		GRHRequired: a.flags&C.IBV_QPF_GRH_REQUIRED != 0,
	}
	if a.link_layer == C.IBV_LINK_LAYER_ETHERNET {
		p.LinkLayer, p.LID = hw.Ethernet, 0
	}
	for i := range C.int(a.pkey_tbl_len) {
		var key C.__be16
		if rc, err := C.ibv_query_pkey(x.c, C.uint8_t(num), i, &key); rc != 0 {
			return Port{}, errnoOrEINVAL(err)
		}
		p.PKeys = append(p.PKeys, binary.BigEndian.Uint16(bytesOf(&key)))
	}
	return p, x.readGIDs(&p.PortInfo, num)
}

// readGIDs reads the GID table of port num into p.
func (x *Context) readGIDs(p *hw.PortInfo, num int) error {
	const maxEntries = math.MaxUint16 / C.sizeof_struct_ibv_gid_entry // The ioctl's buffer length has 16 bits.
	for entryCount := 16; ; entryCount = min(4*entryCount, maxEntries) {
		entries := make([]gidEntry, entryCount)
		switch n := C.ibv_query_gid_table(x.c, &entries[0], C.size_t(entryCount), 0); {
		case n >= 0:
			copyGIDs(p, num, entries[:n])
			return nil
		case n != -C.EINVAL || entryCount == maxEntries: // EINVAL means that entries is too short.
			return syscall.Errno(-n)
		}
	}
}

// copyGIDs copies to p the entries of port num whose index fits hw.Path.GIDIndex. It skips
// unused InfiniBand entries, which the kernel lists as the subnet prefix with a zero GUID.
func copyGIDs(p *hw.PortInfo, num int, entries []gidEntry) {
	for _, e := range entries {
		i, free := int(e.gid_index), p.LinkLayer == hw.InfiniBand && [8]byte(e.gid[8:]) == [8]byte{}
		if int(e.port_num) != num || i > math.MaxUint8 || free {
			continue
		}
		for len(p.GIDs) <= i {
			p.GIDs, p.GIDTypes = append(p.GIDs, hw.GID{}), append(p.GIDTypes, 0)
		}
		p.GIDs[i], p.GIDTypes[i] = hw.GID(e.gid), hw.GIDType(e.gid_type)
	}
}

func decodeMTU(code C.enum_ibv_mtu) hw.MTU { return 128 << code }

func encodeMTU(mtu hw.MTU) C.enum_ibv_mtu { return C.enum_ibv_mtu(bits.Len(uint(mtu >> 8))) }

// errorFromCode converts the result of a call that returns an errno of either sign.
func errorFromCode(rc C.int) error {
	if rc == 0 {
		return nil
	}
	return syscall.Errno(max(rc, -rc))
}

// errnoOrEINVAL returns the errno of a failed call. Some providers do not set one.
func errnoOrEINVAL(errno error) error {
	if errno == nil {
		return syscall.EINVAL
	}
	return errno
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }
