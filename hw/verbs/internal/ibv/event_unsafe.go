//go:build verbs && cgo

package ibv

/*
#include <infiniband/verbs.h>

// These functions acknowledge each event immediately. They return the object's number instead
// of its pointer, because the object may be destroyed after the acknowledgement.

static int64_t next_completion(struct ibv_comp_channel *channel) {
	struct ibv_cq *cq;
	void *num;
	if (ibv_get_cq_event(channel, &cq, &num))
		return -1;
	ibv_ack_cq_events(cq, 1);
	return (uintptr_t)num;
}

struct async { int type; uint32_t num; };

static struct async next_async(struct ibv_context *context) {
	struct ibv_async_event e;
	if (ibv_get_async_event(context, &e))
		return (struct async){-1};
	struct async a = {e.event_type, e.element.port_num};
	switch (e.event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		a.num = e.element.qp->qp_num;
		break;
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		a.num = (uintptr_t)e.element.srq->srq_context;
		break;
	default:
		break;
	}
	ibv_ack_async_event(&e);
	return a;
}
*/
import "C"

import (
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// ChannelFD returns the descriptor that is readable when NextCompletion has an event.
func (x *Context) ChannelFD() int { return int(x.channel.fd) }

// AsyncFD returns the descriptor that is readable when NextAsync has an event.
func (x *Context) AsyncFD() int { return int(x.c.async_fd) }

// NextCompletion returns the number of a CQ with a pending completion event, if any.
func (x *Context) NextCompletion() (num uint32, ok bool) {
	n := C.next_completion(x.channel)
	return uint32(n), n >= 0
}

var eventKinds = map[C.int]hw.EventKind{
	C.IBV_EVENT_QP_FATAL:            hw.EventQPFatal,
	C.IBV_EVENT_QP_REQ_ERR:          hw.EventQPRequestError,
	C.IBV_EVENT_QP_ACCESS_ERR:       hw.EventQPAccessError,
	C.IBV_EVENT_COMM_EST:            hw.EventQPEstablished,
	C.IBV_EVENT_SQ_DRAINED:          hw.EventQPDrained,
	C.IBV_EVENT_QP_LAST_WQE_REACHED: hw.EventQPLastWQE,
	C.IBV_EVENT_SRQ_LIMIT_REACHED:   hw.EventSRQLimit,
	C.IBV_EVENT_PORT_ACTIVE:         hw.EventPortActive,
	C.IBV_EVENT_PORT_ERR:            hw.EventPortDown,
	C.IBV_EVENT_LID_CHANGE:          hw.EventPortChanged,
	C.IBV_EVENT_PKEY_CHANGE:         hw.EventPortChanged,
	C.IBV_EVENT_GID_CHANGE:          hw.EventPortChanged,
	C.IBV_EVENT_SM_CHANGE:           hw.EventPortChanged,
	C.IBV_EVENT_CLIENT_REREGISTER:   hw.EventPortChanged,
}

// NextAsync returns the next asynchronous event, or the zero Event if none is pending. It
// returns an error for a fatal device, CQ or SRQ event, after which outstanding requests may
// never complete.
func (x *Context) NextAsync() (hw.Event, error) {
	for {
		switch e := C.next_async(x.c); e._type {
		case -1:
			return hw.Event{}, nil
		case C.IBV_EVENT_DEVICE_FATAL:
			return hw.Event{}, errors.New("it reported a fatal error or was removed")
		case C.IBV_EVENT_CQ_ERR, C.IBV_EVENT_SRQ_ERR:
			return hw.Event{}, fmt.Errorf("it reported a %s", C.GoString(C.ibv_event_type_str(C.enum_ibv_event_type(e._type))))
		default:
			if kind, ok := eventKinds[e._type]; ok {
				return hw.Event{Kind: kind, Num: uint32(e.num)}, nil
			}
		}
	}
}
