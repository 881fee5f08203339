// Package madqp sends and receives MADs on QP0 and QP1 of a device's ports. It is to a
// software device what ib_mad is to a kernel device.
//
// All ports share one receive CQ, which the pollers serve. A received request goes to the
// registration for its class and method, and a response to the registration whose ID is in
// its transaction ID. Sends are posted inline on the caller's goroutine.
package madqp

import (
	"fmt"
	"slices"
	"sync"

	"github.com/dpeng/dpeng/engine/internal/poller"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/madtransport"
)

// A Mux implements [madtransport.Device]. Its QPs, CQs and memory are freed with the
// device.
//
// pollMu guards completions and is held during delivery. mu guards registrations and
// lastID. Both mu and queue.mu may be locked under pollMu, but not under each other.
type Mux struct {
	device hw.Device
	pd     hw.PD
	recvCQ hw.CQ
	slot   *poller.Slot
	queues []*queue

	pollMu      sync.Mutex
	completions [32]hw.Completion

	mu            sync.Mutex
	registrations []*registration
	lastID        uint32
}

// Open creates the special QPs of every port. pollers serve them after Start.
func Open(device hw.Device, pollers *poller.Pool) (x *Mux, err error) {
	x = &Mux{device: device}
	if x.pd, err = device.NewPD(); err != nil {
		return nil, err
	}
	ports := device.Info().Ports
	if x.recvCQ, err = device.NewCQ(ports * (smiDepth + gsiDepth)); err != nil {
		return nil, err
	}
	for port := 1; port <= ports; port++ {
		info, err := device.Port(port)
		if err == nil {
			err = x.addQueue(port, hw.GSI, gsiDepth)
		}
		if err == nil && info.LinkLayer == hw.InfiniBand {
			err = x.addQueue(port, hw.SMI, smiDepth)
		}
		if err != nil {
			return nil, fmt.Errorf("open the special QPs of port %d: %w", port, err)
		}
	}
	if x.slot, err = pollers.NewSlot(x.recvCQ.Num()); err != nil {
		return nil, err
	}
	return x, nil
}

// Start begins to deliver MADs.
func (x *Mux) Start() { x.slot.Serve(x) }

// Poll implements [poller.Target]. The CQ is armed as soon as it is empty, so
// pollers that are busy with data do not keep polling it.
func (x *Mux) Poll(bool) bool {
	if !x.pollMu.TryLock() {
		return false
	}
	defer x.pollMu.Unlock()
	if x.pollCQ() {
		return true
	}
	x.slot.ClearReady()
	if x.recvCQ.Arm(false) != nil || !x.pollCQ() {
		return false
	}
	x.slot.Wake()
	return true
}

func (x *Mux) pollCQ() bool {
	n, _ := x.recvCQ.Poll(x.completions[:]) // It fails only once the device has closed.
	for i := range n {
		c := &x.completions[i]
		q := x.queues[c.ID>>32]
		if m, from, ok := q.parseMAD(c); ok {
			x.dispatch(q, m, from)
		}
		if c.Status != hw.Flushed {
			_ = q.postRecv(c.ID) // This too fails only once the device has closed.
		}
	}
	if n > 0 {
		x.slot.Yield() // Otherwise a goroutine that a MAD woke would not run until the poller stops spinning.
	}
	return n > 0
}

// dispatch delivers m to its registration. As other stacks do, it responds to an unclaimed Get
// or Set with an error status, so that the sender does not time out.
func (x *Mux) dispatch(q *queue, m *mad.MAD, from mad.Address) {
	h := m.Header()
	x.mu.Lock()
	var owner *registration
	if i := slices.IndexFunc(x.registrations, func(r *registration) bool { return r.queue == q && r.matches(m, h) }); i >= 0 {
		owner = x.registrations[i]
	}
	x.mu.Unlock()
	switch {
	case owner != nil:
		owner.deliver(m, from)
	case h.Method == mad.Get || h.Method == mad.Set:
		_ = q.send(m.Response(mad.StatusBadAttribute), from) // The sender retransmits.
	}
}

// RegisterMAD implements [madtransport.Device].
func (x *Mux) RegisterMAD(port int, filter mad.Filter, deliver func(*mad.MAD, mad.Address)) (madtransport.Transport, error) {
	i := slices.IndexFunc(x.queues, func(q *queue) bool { return q.port == port && q.isQP0 == filter.Class.IsSubnet() })
	if i < 0 {
		return nil, fmt.Errorf("%w: port %d has no QP for class %#x: only InfiniBand ports have QP0", hw.ErrInvalid, port, filter.Class)
	}
	filter.Methods = slices.Clone(filter.Methods)
	r := &registration{mux: x, queue: x.queues[i], filter: filter, deliver: deliver}

	x.mu.Lock()
	defer x.mu.Unlock()
	for _, other := range x.registrations {
		for _, method := range filter.Methods {
			if other.queue == r.queue && other.claims(filter.Class, filter.ClassVersion, filter.OUI, method) {
				return nil, fmt.Errorf("%w: another agent has method %#x of class %#x on port %d", hw.ErrBusy, method, filter.Class, port)
			}
		}
	}
	x.lastID++
	r.id = x.lastID
	x.registrations = append(x.registrations, r)
	return r, nil
}

// A registration implements [madtransport.Transport].
type registration struct {
	mux     *Mux
	queue   *queue
	id      uint32 // the upper half of its requests' transaction IDs
	filter  mad.Filter
	deliver func(*mad.MAD, mad.Address)
}

func (r *registration) matches(m *mad.MAD, h mad.Header) bool {
	if h.Method.IsResponse() {
		return uint32(h.TID>>32) == r.id
	}
	return r.claims(h.Class, h.ClassVersion, m.OUI(), h.Method)
}

func (r *registration) claims(class mad.Class, version uint8, oui uint32, method mad.Method) bool {
	f := &r.filter
	return f.Class == class && f.ClassVersion == version && f.OUI == oui && slices.Contains(f.Methods, method)
}

func (r *registration) Send(m *mad.MAD, to mad.Address, retry mad.Retry) error {
	if retry.Timeout == 0 {
		return r.queue.send(m, to)
	}
	return r.Resend(m, to)
}

func (r *registration) Resend(m *mad.MAD, to mad.Address) error {
	request, h := *m, m.Header()
	h.TID = uint64(r.id)<<32 | uint64(uint32(h.TID))
	request.SetHeader(h)
	return r.queue.send(&request, to)
}

func (r *registration) Close() error {
	x := r.mux
	x.mu.Lock()
	defer x.mu.Unlock()
	x.registrations = slices.DeleteFunc(x.registrations, func(other *registration) bool { return other == r })
	return nil
}
