package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// Dial connects to the service at "host:port", where the port is an RDMA-CM
// service port. On shm the host is localhost. The peer may be any librdmacm program.
//
// It fails with [hw.ErrNoListener], [hw.ErrRefused] or another [*hw.RejectError],
// with [hw.ErrTimeout] or [hw.ErrUnreachable], or with ctx's cause. Once Dial has
// returned, ctx does not affect the connection.
func (e *Engine) Dial(ctx context.Context, address string) (*Conn, error) {
	return e.DialWith(ctx, address, ConnConfig{})
}

// DialWith is Dial with an explicit configuration.
func (e *Engine) DialWith(ctx context.Context, address string, cfg ConnConfig) (*Conn, error) {
	c, err := e.dial(ctx, address, cfg)
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", address, err)
	}
	return c, nil
}

func (e *Engine) dial(ctx context.Context, address string, cfg ConnConfig) (*Conn, error) {
	if err := cmp.Or(context.Cause(ctx), cfg.applyDefaults(e, hw.MaxRequestData)); err != nil {
		return nil, err
	}
	handshake, err := e.resolveRoute(ctx, address, cfg.Timeout)
	if err != nil {
		return nil, err
	}
	c, err := e.newConn(handshake, &cfg)
	if err != nil {
		return nil, errors.Join(err, handshake.Close())
	}
	return c.establish(&cfg, func(params hw.ConnParams) error {
		if err := handshake.Connect(ctx, c.QP, params); err != nil {
			return decodeRejectReason(err)
		}
		close(c.confirmed)
		return nil
	})
}

// resolveRoute returns a handshake with the first of the host's addresses that the
// device can reach.
func (e *Engine) resolveRoute(ctx context.Context, address string, timeout time.Duration) (hw.Handshake, error) {
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	e.pendingCreates.Done() // Close need not wait for a name server.

	ctx, cancel := context.WithTimeoutCause(ctx, timeout, hw.ErrTimeout)
	defer cancel()
	services, err := lookupAddress(ctx, address)
	if err != nil {
		if cause := context.Cause(ctx); cause != nil {
			err = fmt.Errorf("name lookup did not finish: %w", cause)
		}
		return nil, err
	}
	for _, service := range services {
		if addr := service.Addr(); addr.IsUnspecified() { // As in package net, it means the local host.
			service = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), service.Port())
		} else if addr.IsMulticast() {
			return nil, fmt.Errorf("%w: %v is a multicast address", hw.ErrInvalid, addr)
		}
		handshake, resolveErr := e.connector.Resolve(ctx, service)
		if resolveErr == nil {
			return handshake, nil
		}
		err = cmp.Or(err, resolveErr)
	}
	return nil, err
}
