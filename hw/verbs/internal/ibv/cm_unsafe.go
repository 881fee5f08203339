//go:build verbs && cgo

package ibv

/*
#include <rdma/rdma_cma.h>

// Private data is passed as uint8_t *. For a void pointer, cgo scans the whole object that
// contains the data, and panics if the object holds a Go pointer.

static int accept_or_connect(struct rdma_cm_id *id, int accept, struct rdma_conn_param param, const uint8_t *data) {
	param.private_data = data;
	return accept ? rdma_accept(id, &param) : rdma_connect(id, &param);
}

static int reject(struct rdma_cm_id *id, const uint8_t *data, uint8_t n) { return rdma_reject(id, data, n); }

static int set_ack_timeout(struct rdma_cm_id *id, uint8_t code) {
	return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &code, sizeof code);
}

static int listen_on_both_families(struct rdma_cm_id *id) {
	int only = 0;
	return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only, sizeof only);
}
*/
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Channel is an rdma_event_channel.
type Channel struct{ c *C.struct_rdma_event_channel }

// NewChannel calls rdma_create_event_channel.
func NewChannel() (Channel, error) {
	c, err := C.rdma_create_event_channel()
	if c == nil {
		return Channel{}, errnoOrEINVAL(err)
	}
	return Channel{c}, nil
}

// FD returns the descriptor that is readable when Next has an event.
func (ch Channel) FD() int { return int(ch.c.fd) }

// Close destroys the channel. Its IDs must already be closed.
func (ch Channel) Close() { C.rdma_destroy_event_channel(ch.c) }

// A CMEventKind is an rdma_cm_event_type.
type CMEventKind int

// The event kinds of an RC connection.
const (
	AddrResolved  CMEventKind = C.RDMA_CM_EVENT_ADDR_RESOLVED
	AddrError     CMEventKind = C.RDMA_CM_EVENT_ADDR_ERROR
	RouteResolved CMEventKind = C.RDMA_CM_EVENT_ROUTE_RESOLVED
	RouteError    CMEventKind = C.RDMA_CM_EVENT_ROUTE_ERROR
	Request       CMEventKind = C.RDMA_CM_EVENT_CONNECT_REQUEST
	Response      CMEventKind = C.RDMA_CM_EVENT_CONNECT_RESPONSE
	ConnectError  CMEventKind = C.RDMA_CM_EVENT_CONNECT_ERROR
	Unreachable   CMEventKind = C.RDMA_CM_EVENT_UNREACHABLE
	Rejected      CMEventKind = C.RDMA_CM_EVENT_REJECTED
	Established   CMEventKind = C.RDMA_CM_EVENT_ESTABLISHED
	Disconnected  CMEventKind = C.RDMA_CM_EVENT_DISCONNECTED
	DeviceRemoval CMEventKind = C.RDMA_CM_EVENT_DEVICE_REMOVAL
)

// A CMEvent is a copy of an rdma_cm_event that has already been acknowledged.
type CMEvent struct {
	Kind         CMEventKind
	ID, Listener ID
	Status       int      // a reject reason, or a negative errno
	Peer         hw.Offer // with the depths from the peer's perspective
}

// Errno returns e.Status as an error, for an event whose status is an errno.
func (e *CMEvent) Errno() error { return syscall.Errno(-e.Status) }

// Next returns the next event, if there is one.
func (ch Channel) Next() (CMEvent, bool) {
	var e *C.struct_rdma_cm_event
	if C.rdma_get_cm_event(ch.c, &e) != 0 {
		return CMEvent{}, false
	}
	defer C.rdma_ack_cm_event(e)
	conn := (*C.struct_rdma_conn_param)(unsafe.Pointer(&e.param))
	return CMEvent{
		Kind: CMEventKind(e.event), ID: ID{e.id}, Listener: ID{e.listen_id}, Status: int(e.status),
		Peer: hw.Offer{ // The kernel swaps the depths to the local perspective. Swap them back.
			PrivateData:        C.GoBytes(conn.private_data, C.int(conn.private_data_len)),
			ResponderResources: int(conn.initiator_depth),
			InitiatorDepth:     int(conn.responder_resources),
		},
	}, true
}

// An ID is an rdma_cm_id in RDMA_PS_TCP. The caller creates the QP and changes its state.
type ID struct{ c *C.struct_rdma_cm_id }

// NewID creates an ID whose events arrive on ch.
func (ch Channel) NewID() (ID, error) {
	var c *C.struct_rdma_cm_id
	rc, err := C.rdma_create_id(ch.c, &c, nil, C.RDMA_PS_TCP)
	return ID{c}, errorFromResult(rc, err)
}

// Close destroys the ID. The kernel rejects or disconnects its connection, if any.
func (id ID) Close() { C.rdma_destroy_id(id.c) }

// ResolveAddr starts resolving the address to into a local device. The source address from is
// optional.
func (id ID) ResolveAddr(from netip.Addr, to netip.AddrPort, timeout time.Duration) error {
	var source *C.struct_sockaddr
	if from.IsValid() {
		source = toSockaddr(netip.AddrPortFrom(from, 0))
	}
	rc, err := C.rdma_resolve_addr(id.c, source, toSockaddr(to), C.int(timeout.Milliseconds()))
	return errorFromResult(rc, err)
}

// SetACKTimeout sets the ACK timeout that the REQ proposes for the peer's QP. It must
// precede ResolveRoute, which on RoCE derives the path's packet lifetime from it. On
// InfiniBand the REQ carries a value from the subnet administrator's path record instead.
func (id ID) SetACKTimeout(timeout time.Duration) error {
	code := ibproto.EncodeTimeout(timeout)
	if code == 0 { // A path cannot express an infinite timeout.
		return nil
	}
	rc, err := C.set_ack_timeout(id.c, C.uint8_t(code))
	return errorFromResult(rc, err)
}

// ResolveRoute starts resolving the path to the peer.
func (id ID) ResolveRoute(timeout time.Duration) error {
	rc, err := C.rdma_resolve_route(id.c, C.int(timeout.Milliseconds()))
	return errorFromResult(rc, err)
}

// Bind binds the ID to addr. An unspecified address binds all IPv4 and IPv6 addresses.
func (id ID) Bind(addr netip.AddrPort) error {
	if addr.Addr().IsUnspecified() {
		addr = netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
		if rc, err := C.listen_on_both_families(id.c); rc != 0 {
			return errnoOrEINVAL(err)
		}
	}
	rc, err := C.rdma_bind_addr(id.c, toSockaddr(addr))
	return errorFromResult(rc, err)
}

// Listen binds the ID to addr and listens. It uses the maximum backlog, because the kernel
// drops a REQ beyond the backlog without sending a REJ.
func (id ID) Listen(addr netip.AddrPort) error {
	if err := id.Bind(addr); err != nil {
		return err
	}
	rc, err := C.rdma_listen(id.c, 0)
	return errorFromResult(rc, err)
}

// A RouteInfo holds the device, port and addresses that an ID is bound or resolved to.
type RouteInfo struct {
	Device        string // empty for a listener on all devices
	Port          int
	GID           hw.GID
	MTU           hw.MTU // the path MTU; 0 until the route is resolved
	Local, Remote netip.AddrPort
}

// RouteInfo returns the ID's current binding.
func (id ID) RouteInfo() RouteInfo {
	route := &id.c.route
	p := RouteInfo{
		Port:   int(id.c.port_num),
		GID:    hw.GID(route.addr.addr[:]), // ibaddr.sgid
		Local:  toAddrPort(C.rdma_get_local_addr(id.c)),
		Remote: toAddrPort(C.rdma_get_peer_addr(id.c)),
	}
	if id.c.verbs != nil {
		p.Device = C.GoString(C.ibv_get_device_name(id.c.verbs.device))
	}
	if route.num_paths > 0 {
		p.MTU = decodeMTU(C.enum_ibv_mtu(route.path_rec.mtu))
	}
	return p
}

// QueryQPAttr sets the fields of a that come from the route and the peer's CM message.
func (id ID) QueryQPAttr(a *hw.QPAttr) error {
	var init, rtr, rts C.struct_ibv_qp_attr
	for state, attr := range map[C.enum_ibv_qp_state]*C.struct_ibv_qp_attr{C.IBV_QPS_INIT: &init, C.IBV_QPS_RTR: &rtr, C.IBV_QPS_RTS: &rts} {
		attr.qp_state = state
		if rc, err := C.rdma_init_qp_attr(id.c, attr, new(C.int)); rc != 0 {
			return errnoOrEINVAL(err)
		}
	}
	a.Port, a.PKeyIndex = int(init.port_num), uint16(init.pkey_index)
	a.Path, a.MTU, a.DestQPN = convertAHAttr(&rtr.ah_attr), decodeMTU(rtr.path_mtu), hw.QPN(rtr.dest_qp_num)
	a.RecvPSN, a.SendPSN = hw.PSN(rtr.rq_psn%(1<<24)), hw.PSN(rts.sq_psn%(1<<24))
	a.Timeout, a.Retries, a.RNRRetries = ibproto.DecodeTimeout(uint8(rts.timeout)), int(rts.retry_cnt), int(rts.rnr_retry)
	return nil
}

// Connect sends a REQ.
func (id ID) Connect(qpn hw.QPN, params hw.ConnParams) error {
	return id.sendConnParam(0, qpn, params)
}

// Accept sends a REP.
func (id ID) Accept(qpn hw.QPN, params hw.ConnParams) error { return id.sendConnParam(1, qpn, params) }

func (id ID) sendConnParam(accept C.int, qpn hw.QPN, params hw.ConnParams) error {
	param := C.struct_rdma_conn_param{
		private_data_len:    C.uint8_t(len(params.PrivateData)),
		responder_resources: C.uint8_t(params.ResponderResources),
		initiator_depth:     C.uint8_t(params.InitiatorDepth),
		retry_count:         C.uint8_t(params.Retries),
		rnr_retry_count:     hw.RNRForever, // It limits the peer's sends, and params.RNRRetries the local QP's.
		qp_num:              C.uint32_t(qpn),
	}
	if params.SRQ {
		param.srq = 1
	}
	rc, err := C.accept_or_connect(id.c, accept, param, (*C.uint8_t)(unsafe.SliceData(params.PrivateData)))
	return errorFromResult(rc, err)
}

// Reject sends a REJ with data as its private data.
func (id ID) Reject(data []byte) error {
	rc, err := C.reject(id.c, (*C.uint8_t)(unsafe.SliceData(data)), C.uint8_t(len(data)))
	return errorFromResult(rc, err)
}

// Establish sends the RTU for a received REP.
func (id ID) Establish() error {
	rc, err := C.rdma_establish(id.c)
	return errorFromResult(rc, err)
}

// Disconnect sends a DREQ, or the DREP for the peer's DREQ.
func (id ID) Disconnect() error {
	rc, err := C.rdma_disconnect(id.c)
	return errorFromResult(rc, err)
}

// errorFromResult converts the results of a call that returns 0 or sets errno.
func errorFromResult(rc C.int, errno error) error {
	if rc == 0 {
		return nil
	}
	return errnoOrEINVAL(errno)
}

func toSockaddr(a netip.AddrPort) *C.struct_sockaddr {
	inet6 := new(syscall.RawSockaddrInet6)
	binary.BigEndian.PutUint16(bytesOf(&inet6.Port), a.Port())
	if addr := a.Addr().Unmap(); addr.Is4() {
		inet4 := (*syscall.RawSockaddrInet4)(unsafe.Pointer(inet6))
		inet4.Family, inet4.Addr = syscall.AF_INET, addr.As4()
	} else {
		inet6.Family, inet6.Addr, inet6.Scope_id = syscall.AF_INET6, addr.As16(), scopeID(addr.Zone())
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(inet6))
}

// scopeID returns the interface index of an IPv6 zone, or 0 if zone is unknown. The kernel
// rejects 0 for an address that needs a scope.
func scopeID(zone string) uint32 {
	index, err := strconv.Atoi(zone)
	if err != nil && zone != "" {
		if iface, err := net.InterfaceByName(zone); err == nil {
			index = iface.Index
		}
	}
	return uint32(index)
}

func toAddrPort(sa *C.struct_sockaddr) netip.AddrPort {
	inet6 := (*syscall.RawSockaddrInet6)(unsafe.Pointer(sa))
	addr := netip.AddrFrom16(inet6.Addr).Unmap()
	if inet6.Family == syscall.AF_INET {
		addr = netip.AddrFrom4((*syscall.RawSockaddrInet4)(unsafe.Pointer(sa)).Addr)
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(bytesOf(&inet6.Port)))
}
