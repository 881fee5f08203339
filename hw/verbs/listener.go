//go:build verbs && cgo

package verbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

var errListenerClosed = fmt.Errorf("listener: %w", hw.ErrClosed)

type listener struct {
	device   *device
	addr     netip.AddrPort
	requests chan *handshake
	done     chan struct{} // closed when cause is set

	// Guarded by connector.mu.
	id    ibv.ID
	cause error
}

// Listen implements [hw.Connector]. On RoCE, a loopback address is replaced by the device's
// own address, and only peers at that address may connect.
func (d *device) Listen(service netip.AddrPort, backlog int) (hw.Listener, error) {
	l := &listener{device: d, requests: make(chan *handshake, backlog), done: make(chan struct{})}
	bindAddr := service
	if localAddrs := d.chooseLocalAddrs(service.Addr()); service.Addr().IsLoopback() && len(localAddrs) > 0 {
		bindAddr = netip.AddrPortFrom(localAddrs[0], service.Port())
	}
	d.cm.mu.Lock()
	defer d.cm.mu.Unlock()
	var err error
	if l.id, err = d.newID(l); err != nil {
		return nil, err
	}
	err = l.id.Listen(bindAddr)
	// The kernel also returns EADDRNOTAVAIL for a port conflict that involves a wildcard
	// address.
	inUse := errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL) && l.id.Bind(netip.AddrPortFrom(bindAddr.Addr(), 0)) == nil
	switch info := l.id.RouteInfo(); {
	case inUse:
		err = hw.ErrAddrInUse
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.ENODEV), err == nil && info.Device != "" && info.Device != d.info.Name:
		err = fmt.Errorf("%w: %v is not an address of %s", hw.ErrInvalid, service.Addr(), d.info.Name)
	case err == nil:
		l.addr = netip.AddrPortFrom(service.Addr(), info.Local.Port())
		return l, nil
	}
	d.cm.destroyID(&l.id)
	return nil, err
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) handleEvent(e *ibv.CMEvent) (callback func()) {
	d := l.device
	if e.Kind != ibv.Request {
		if err := d.errorFromEvent(e); err != nil {
			return l.terminate(err)
		}
		return nil
	}
	h, info := d.newHandshake(), e.ID.RouteInfo()
	h.id, h.stage, h.peer = e.ID, stageRequested, e.Peer
	d.cm.owners[h.id] = h
	// With a wildcard address, the kernel listens on all devices.
	foreign := info.Device != d.info.Name || l.addr.Addr().IsLoopback() && info.Remote.Addr() != info.Local.Addr()
	if foreign || len(l.requests) == cap(l.requests) || h.recordRoute(info) != nil {
		h.close()
	} else {
		l.requests <- h
	}
	return nil
}

func (l *listener) Next(ctx context.Context) (hw.Handshake, error) {
	select {
	case h := <-l.requests:
		return h, nil
	case <-l.done:
		return nil, l.cause
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (l *listener) terminate(cause error) (callback func()) {
	if l.cause != nil {
		return nil
	}
	l.device.cm.destroyID(&l.id)
	l.cause = cause
	close(l.done)
	for {
		select {
		case h := <-l.requests:
			h.close()
		default:
			return nil
		}
	}
}

func (l *listener) Close() error {
	l.device.cm.mu.Lock()
	defer l.device.cm.mu.Unlock()
	l.terminate(errListenerClosed)
	return nil
}
