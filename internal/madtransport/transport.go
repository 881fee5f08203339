// Package madtransport is the interface between MAD agents and the devices that
// carry their MADs: umad on a kernel device, or QP0 and QP1 on any other.
package madtransport

import "github.com/dpeng/dpeng/hw/mad"

// A Device is an hw.Device with its own MAD transport, such as a kernel device with umad.
// On any other device, the engine opens QP0 and QP1 itself.
type Device interface {
	// RegisterMAD registers for the requests on port that match filter. It returns
	// hw.ErrBusy if another registration matches any of them. It calls deliver, serially,
	// with each such request and with each response to the transport's own requests.
	// deliver must not block, and must copy m to retain it.
	RegisterMAD(port int, filter mad.Filter, deliver func(m *mad.MAD, from mad.Address)) (Transport, error)
}

// A Transport sends the MADs of one registration. It never modifies them.
type Transport interface {
	// Send sends m. If retry.Timeout is set, m is a request that expects a response. The
	// transport may replace the upper 32 bits of a request's transaction ID.
	Send(m *mad.MAD, to mad.Address, retry mad.Retry) error
	// Resend is called each time a request times out. It does nothing in a transport that
	// retransmits by itself.
	Resend(m *mad.MAD, to mad.Address) error
	// Close unregisters the filter.
	Close() error
}
