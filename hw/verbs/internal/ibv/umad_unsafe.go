//go:build verbs && cgo

package ibv

/*
#include <stdlib.h>
#include <infiniband/umad.h>
*/
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
)

// An Agent is a umad port with one registration.
type Agent struct {
	fd C.int
	id C.uint32_t
}

// A packet is a struct ib_user_mad followed by its MAD.
type packet struct {
	agent, status, timeout, retries, length uint32
	address                                 [C.sizeof_ib_mad_addr_t]byte
	mad                                     mad.MAD
}

// OpenAgent opens a umad port. The caller must then call Register.
func OpenAgent(device string, port int) (*Agent, error) {
	name := C.CString(device)
	defer C.free(unsafe.Pointer(name))
	syscall.ForkLock.RLock() // libibumad does not set O_CLOEXEC.
	defer syscall.ForkLock.RUnlock()
	fd := C.umad_open_port(name, C.int(port))
	if fd < 0 {
		return nil, errorFromCode(fd)
	}
	syscall.CloseOnExec(int(fd))
	return &Agent{fd: fd}, nil
}

// Register registers the agent for the class and methods of filter.
func (a *Agent) Register(filter mad.Filter) error {
	attr := C.struct_umad_reg_attr{mgmt_class: C.uint8_t(filter.Class), mgmt_class_version: C.uint8_t(filter.ClassVersion), oui: C.uint32_t(filter.OUI)}
	for _, method := range filter.Methods {
		attr.method_mask[method/64%2] |= 1 << (method % 64)
	}
	return errorFromCode(C.umad_register2(a.fd, &attr, &a.id))
}

// FD returns the descriptor that is readable when Next has a MAD.
func (a *Agent) FD() int { return int(a.fd) }

// Close closes the port.
func (a *Agent) Close() { C.umad_close_port(a.fd) }

// Send sends m. The kernel retransmits a request, as retry specifies, until a response
// arrives.
func (a *Agent) Send(m *mad.MAD, to mad.Address, retry mad.Retry) error {
	p := &packet{mad: *m}
	mad.Linux.Put(p.address[:], to)
	milliseconds := (retry.Timeout + 999_999) / 1_000_000
	rc, err := C.umad_send(a.fd, C.int(a.id), unsafe.Pointer(p), mad.Size, C.int(milliseconds), C.int(retry.Retries))
	return errorFromResult(rc, err)
}

// Next returns the next received MAD, if any.
func (a *Agent) Next() (*mad.MAD, mad.Address, bool) {
	for {
		p, length := new(packet), C.int(mad.Size)
		if C.umad_recv(a.fd, unsafe.Pointer(p), &length, 0) < 0 {
			return nil, mad.Address{}, false
		}
		// A nonzero status marks a locally sent request that timed out.
		if from, err := mad.Linux.Parse(p.address[:]); p.status == 0 && err == nil {
			if from.QPN != hw.SMIQPN {
				from.QKey = hw.GSIQKey // The kernel does not report the Q_Key.
			}
			return &p.mad, from, true
		}
	}
}
