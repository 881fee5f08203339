// Package agent sends and receives management datagrams (MADs) on a port, like libibumad.
// Create an agent with engine.Engine.NewAgent.
//
// The device delivers each MAD that matches the agent's filter. A response goes to the
// [Agent.Request] call with its transaction ID, and a request is queued for [Agent.Receive].
package agent

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/madtransport"
)

func init() { engineapi.OpenAgent = openAgent }

// Backlog is the number of requests that can be queued for [Agent.Receive]. More are dropped.
const Backlog = 256

var errClosed = fmt.Errorf("MAD agent: %w", hw.ErrClosed)

// A Message is a received MAD.
type Message struct {
	*mad.MAD
	From mad.Address // the destination for a response
}

// An Agent is one registration on a port. It is safe for concurrent use. No method
// modifies its MAD argument, so the caller may share or resend it.
type Agent struct {
	transport madtransport.Transport
	class     mad.Class
	requests  chan Message
	done      chan struct{}
	closeOnce func() error

	// mu guards transactions. No other lock is acquired while it is held.
	mu           sync.Mutex
	transactions map[uint32]transaction // by the low 32 bits of the transaction ID
}

func openAgent(device madtransport.Device, port int, filter mad.Filter, onClosed func(io.Closer)) (_ io.Closer, err error) {
	switch {
	case filter.Class == 0:
		return nil, fmt.Errorf("%w: Filter.Class is 0, expected a management class", hw.ErrInvalid)
	case filter.Class.HasOUI() != (filter.OUI != 0) || filter.OUI >= 1<<24:
		return nil, fmt.Errorf("%w: OUI is %#x for class %#x, expected a nonzero 24-bit OUI for classes 0x30 to 0x4f and 0 for others", hw.ErrInvalid, filter.OUI, filter.Class)
	}
	if i := slices.IndexFunc(filter.Methods, mad.Method.IsResponse); i >= 0 {
		return nil, fmt.Errorf("%w: Filter.Methods has the response method %#x, expected only request methods", hw.ErrInvalid, filter.Methods[i])
	}
	a := &Agent{class: filter.Class, requests: make(chan Message, Backlog), done: make(chan struct{}), transactions: map[uint32]transaction{}}
	if a.transport, err = device.RegisterMAD(port, filter, a.deliverMAD); err != nil {
		return nil, err
	}
	a.closeOnce = sync.OnceValue(func() error {
		close(a.done)
		defer onClosed(a)
		return a.transport.Close()
	})
	return a, nil
}

func (a *Agent) deliverMAD(m *mad.MAD, from mad.Address) {
	header, queue := m.Header(), a.requests
	if header.Method.IsResponse() {
		a.mu.Lock()
		t := a.transactions[uint32(header.TID)]
		a.mu.Unlock()
		if queue = t.response; !t.matchesSource(from.Path) {
			return
		}
	}
	if header.Class == a.class && len(queue) < cap(queue) { // queue has no other sender.
		queue <- Message{new(*m), from}
	}
}

// Send sends a response, or any other MAD that expects no response.
func (a *Agent) Send(m *mad.MAD, to mad.Address) error { return a.sendMAD(m, to, mad.Retry{}) }

func (a *Agent) sendMAD(m *mad.MAD, to mad.Address, retry mad.Retry) error {
	select {
	case <-a.done:
		return errClosed
	default:
	}
	if class := m.Header().Class; class != a.class {
		return fmt.Errorf("%w: the MAD's class is %#x, expected the agent's class %#x", hw.ErrInvalid, class, a.class)
	}
	return a.transport.Send(m, to, retry)
}

// Receive waits for a request that matches the agent's filter.
func (a *Agent) Receive(ctx context.Context) (Message, error) {
	select {
	case message := <-a.requests:
		return message, nil
	case <-ctx.Done():
		return Message{}, context.Cause(ctx)
	case <-a.done:
		return Message{}, errClosed
	}
}

// Close unregisters the agent. Blocked calls return [hw.ErrClosed].
func (a *Agent) Close() error { return a.closeOnce() }
