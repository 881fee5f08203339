package cm

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// Service ports are allocated from Linux's ephemeral range.
const firstEphemeralPort, ephemeralPortCount = 32768, 28232

// A listener implements [hw.Listener].
type listener struct {
	manager *Manager
	addr    netip.AddrPort
	backlog int
	entries []io.Closer   // in the directories of shm fabrics
	ready   chan struct{} // holds a token while queue is not empty
	done    chan struct{}

	// Guarded by Manager.mu.
	queue        list.List // of *conn, for Next
	pendingCount int       // requests that have neither ended nor been confirmed
	closed       bool
}

// Listen implements [hw.Connector].
func (m *Manager) Listen(service netip.AddrPort, backlog int) (hw.Listener, error) {
	if err := m.checkLocalAddr(service.Addr()); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.unlock()
	if service.Port() != 0 {
		return m.listen(service, backlog)
	}
	for range ephemeralPortCount {
		if l, err := m.listen(netip.AddrPortFrom(service.Addr(), m.nextPort()), backlog); !errors.Is(err, hw.ErrAddrInUse) {
			return l, err
		}
	}
	return nil, fmt.Errorf("%w: no service port is free", hw.ErrAddrInUse)
}

func (m *Manager) nextPort() uint16 {
	m.sourcePort = (m.sourcePort + 1) % ephemeralPortCount
	return firstEphemeralPort + m.sourcePort
}

// checkLocalAddr rejects an address that no port has.
func (m *Manager) checkLocalAddr(addr netip.Addr) error {
	for _, p := range m.ports {
		info, err := m.device.Port(p.num)
		if err != nil {
			return err
		}
		if p.directory != "" && addr.IsLoopback() || addr.IsUnspecified() ||
			p.directory == "" && slices.Contains(info.GIDs, wire.GIDOf(addr)) {
			return nil
		}
	}
	return fmt.Errorf("%w: %s does not have the address %v: omit the host, or open udp:%[3]v", hw.ErrInvalid, m.device.Info().Name, addr)
}

func (m *Manager) listen(service netip.AddrPort, backlog int) (hw.Listener, error) {
	addr := service.Addr().WithZone("")
	for _, other := range m.listeners[service.Port()] {
		if bound := other.addr.Addr(); bound == addr || bound.IsUnspecified() || addr.IsUnspecified() {
			return nil, hw.ErrAddrInUse
		}
	}
	l := &listener{manager: m, addr: netip.AddrPortFrom(addr, service.Port()), backlog: backlog, ready: make(chan struct{}, 1), done: make(chan struct{})}
	for i, p := range m.ports {
		first := slices.IndexFunc(m.ports, func(other *port) bool { return other.directory == p.directory }) == i
		if p.directory == "" || !first || !l.serves(p, addr) {
			continue
		}
		entry, err := m.publish(p, service.Port())
		if err != nil {
			return nil, errors.Join(err, l.closeEntries())
		}
		l.entries = append(l.entries, entry)
	}
	m.listeners[service.Port()] = append(m.listeners[service.Port()], l)
	return l, nil
}

// serves reports whether l accepts requests for addr that arrive on p. On shm, all
// loopback addresses are equivalent.
func (l *listener) serves(p *port, addr netip.Addr) bool {
	local := l.addr.Addr()
	if p.directory != "" {
		return local.IsUnspecified() || local.IsLoopback()
	}
	return local.IsUnspecified() || local == addr
}

func (m *Manager) findListener(p *port, service netip.AddrPort) *listener {
	for _, l := range m.listeners[service.Port()] {
		if l.serves(p, service.Addr()) {
			return l
		}
	}
	return nil
}

func (l *listener) add(c *conn) {
	l.pendingCount++
	c.listener, c.queueElement = l, l.queue.PushBack(c)
	l.signalReady()
}

func (l *listener) signalReady() {
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

func (c *conn) leaveBacklog() {
	if l := c.listener; l != nil {
		l.pendingCount--
		l.queue.Remove(c.queueElement) // A no-op if Next has removed it.
		c.listener, c.queueElement = nil, nil
	}
}

// Addr implements [hw.Listener].
func (l *listener) Addr() netip.AddrPort { return l.addr }

// Next implements [hw.Listener].
func (l *listener) Next(ctx context.Context) (hw.Handshake, error) {
	for {
		select {
		case <-l.ready:
		case <-l.done:
			return nil, fmt.Errorf("listener: %w", hw.ErrClosed)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if c := l.dequeue(); c != nil {
			return c, nil
		}
	}
}

func (l *listener) dequeue() *conn {
	l.manager.mu.Lock()
	defer l.manager.unlock()
	if l.queue.Len() == 0 {
		return nil
	}
	if l.queue.Len() > 1 {
		l.signalReady()
	}
	return l.queue.Remove(l.queue.Front()).(*conn)
}

// Close implements [hw.Listener].
func (l *listener) Close() error {
	m, port := l.manager, l.addr.Port()
	m.mu.Lock()
	defer m.unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	close(l.done)
	if m.listeners[port] = slices.DeleteFunc(m.listeners[port], func(other *listener) bool { return other == l }); len(m.listeners[port]) == 0 {
		delete(m.listeners, port)
	}
	for l.queue.Len() > 0 {
		l.queue.Front().Value.(*conn).reject(hw.RejectNoListener, nil, errClosed)
	}
	return l.closeEntries()
}

func (l *listener) closeEntries() (err error) {
	for _, entry := range l.entries {
		err = errors.Join(err, entry.Close())
	}
	return err
}
