package hca

import (
	"fmt"
	"iter"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A Link is the network behind one port. The HCA calls its methods with the lock held.
type Link interface {
	Info() hw.PortInfo
	// Resolve completes an address from its path, or returns why the link cannot use the
	// path.
	Resolve(*format.Address) error
	// Attach starts the transport of a QP that is moving to RTR.
	Attach(*QP) (Transport, error)

	// Poll receives a bounded amount of traffic, and reports whether there was any.
	Poll() bool
	// Sleep arranges for [HCA.Wake] when Poll has work. It returns false if it
	// has work already.
	Sleep() bool

	// Close is called once, without the lock, after every QP has been destroyed.
	Close()
}

// A DirectLink is a Link whose peers map regions and access them without the HCA.
type DirectLink interface {
	Link
	// Withdraw tells peers to unmap a region that is no longer live. After it returns,
	// no peer writes to the region's memory.
	Withdraw(*Region)
}

// A DirectTransport is the Transport of a [DirectLink].
type DirectTransport interface {
	Transport
	// RevokeGrant stops the peer's direct access through the QP, until its next request.
	RevokeGrant()
	// CancelReferences stops the peer from reading the buffers of in-flight requests.
	// Those that it has not executed are retransmitted.
	CancelReferences()
}

// DirectLinks yields the HCA's direct links.
func (h *HCA) DirectLinks() iter.Seq[DirectLink] {
	return func(yield func(DirectLink) bool) {
		for _, link := range h.links {
			if direct, ok := link.(DirectLink); ok && !yield(direct) {
				return
			}
		}
	}
}

// A MulticastLink is a Link that delivers to groups of UD QPs.
type MulticastLink interface {
	Link
	Join(*QP, hw.GID) error
	Leave(*QP, hw.GID)
}

// A Transport carries one QP's messages over its link, from RTR until the QP
// fails or is reset.
type Transport interface {
	// Transmit starts requests from [QP.Peek]. If it stops before the last, it arranges to
	// be called again: by [QP.Schedule], a timer, or an acknowledgement.
	Transmit()
	// Detach cancels the in-flight requests. No buffer is accessed after it returns.
	Detach()
}

// AddPort adds a port with the link that open returns. After an error, the only valid call
// is Close.
func (h *HCA) AddPort(capture func(hw.LinkLayer, []byte), open func(*Port) (Link, error)) (Link, error) {
	port := &Port{HCA: h, Num: len(h.ports) + 1, Capture: h.deferCapture(capture)}
	h.ports = append(h.ports, port)
	link, err := open(port)
	if err == nil {
		h.links = append(h.links, link)
	}
	return link, err
}

// Counters returns a port's counters.
func (h *HCA) Counters(port int) (hw.Counters, error) {
	if _, err := h.Link(port); err != nil {
		return hw.Counters{}, err
	}
	return h.ports[port-1].Counters, nil
}

// Link returns the link behind a port.
func (h *HCA) Link(port int) (Link, error) {
	if h.closed {
		return nil, fmt.Errorf("device: %w", hw.ErrClosed)
	}
	if port < 1 || port > len(h.links) {
		return nil, fmt.Errorf("%w: port %d: the device has ports 1 to %d", hw.ErrInvalid, port, len(h.links))
	}
	return h.links[port-1], nil
}

// Resolve returns the address for path, or the reason why port cannot use path.
func (h *HCA) Resolve(port int, path hw.Path) (format.Address, error) {
	to := format.Address{Path: path, Port: uint8(port)}
	link, err := h.Link(port)
	if err != nil {
		return to, err
	}
	info := link.Info()
	if err = driver.CheckPath(&info, path); err == nil {
		err = link.Resolve(&to)
	}
	return to, err
}
