package bench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// connectTimeout bounds the wait for each connection.
const connectTimeout = 10 * time.Second

// A connector is a driver that has a connection manager.
type connector interface {
	Listen(address string) (*engine.Listener, error)
	DialWith(ctx context.Context, address string, cfg engine.ConnConfig) (*engine.Conn, error)
	connConfig(hw.QPSize) engine.ConnConfig
}

// serviceIP returns the IP address at which a connection manager reaches port. On an
// InfiniBand adapter that is host, the local address of the control connection.
func serviceIP(port hw.Endpoint, software bool, host netip.Addr) netip.Addr {
	switch {
	case port.LinkLayer == hw.Ethernet:
		return wire.AddrOf(port.GID)
	case software:
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return host
}

// acceptConnections listens on a free service port, calls announce to send that port to
// the client, and accepts one connection for each QP.
func (e *endpoint) acceptConnections(ctx context.Context, host netip.Addr, announce func()) (_ []qpState, err error) {
	d := e.driver.(connector)
	listener, err := d.Listen(":0")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, listener.Close()) }()
	ip := serviceIP(e.address.Endpoint, e.driver.Info().Software, host)
	e.address.Service = netip.AddrPortFrom(ip.WithZone(""), listener.Addr().Port())
	announce()
	return e.establishConnections(ctx, func(ctx context.Context, cfg engine.ConnConfig) (*engine.Conn, error) {
		conn, err := listener.AcceptWith(ctx, cfg)
		if err == nil {
			err = conn.Confirmed(ctx)
		}
		return conn, err
	})
}

// dialConnections makes one connection to the server for each QP. zone is the IPv6 zone
// of the control connection, which a link-local service address needs.
func (e *endpoint) dialConnections(ctx context.Context, zone string) ([]qpState, error) {
	service := e.peer.Service
	if ip := service.Addr(); ip.IsLinkLocalUnicast() {
		service = netip.AddrPortFrom(ip.WithZone(zone), service.Port())
	}
	return e.establishConnections(ctx, func(ctx context.Context, cfg engine.ConnConfig) (*engine.Conn, error) {
		return e.driver.(connector).DialWith(ctx, service.String(), cfg)
	})
}

// establishConnections connects the QPs sequentially, so that both sides index them in
// the same order. Closing the driver closes the connections.
func (e *endpoint) establishConnections(ctx context.Context, connect func(context.Context, engine.ConnConfig) (*engine.Conn, error)) ([]qpState, error) {
	cfg := e.driver.(connector).connConfig(e.plan.qpSize())
	cfg.MTU, cfg.ACKTimeout, cfg.Retries = e.plan.MTU, harness.ACKTimeout, harness.RetryCount
	states := make([]qpState, e.plan.QPs)
	for i := range states {
		ctx, cancel := context.WithTimeoutCause(ctx, connectTimeout, hw.ErrTimeout)
		conn, err := connect(ctx, cfg)
		cancel()
		if err != nil {
			return nil, fmt.Errorf("connect QP %d of %d: %w", i+1, len(states), err)
		}
		if actual, expected := conn.Endpoint().Port, e.address.Endpoint.Port; actual != expected {
			return nil, harness.InputErrorf("the connection manager chose port %d of %s, expected port %d", actual, e.address.Device, expected)
		}
		states[i] = qpState{qp: conn.QP, index: i, remote: e.peer.Target}
	}
	return states, nil
}
