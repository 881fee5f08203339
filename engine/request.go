package engine

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
)

// A Request is a peer's connection request. It expires after about a minute.
type Request struct {
	hw.Offer
	LocalAddr, RemoteAddr netip.AddrPort

	engine      *Engine
	handshake   hw.Handshake
	isDecided   atomic.Bool // Accept or Reject has been called
	isAbandoned bool        // Accept failed because of the peer
}

var errAlreadyDecided = fmt.Errorf("%w: the request has been answered already", hw.ErrInvalid)

// Accept creates the connection. It does not wait for the peer: see [Conn.Confirmed].
// If it fails, the request is rejected, as by [Request.RejectNoResources] if the QP
// could not be created.
func (r *Request) Accept(cfg ConnConfig) (*Conn, error) {
	if r.isDecided.Swap(true) {
		return nil, errAlreadyDecided
	}
	c, err := r.accept(cfg)
	if err != nil {
		return nil, fmt.Errorf("accept %v: %w", r.RemoteAddr, err)
	}
	return c, nil
}

func (r *Request) accept(cfg ConnConfig) (*Conn, error) {
	if err := cfg.applyDefaults(r.engine, hw.MaxAcceptData); err != nil {
		return nil, errors.Join(err, r.handshake.Close())
	}
	c, err := r.engine.newConn(r.handshake, &cfg)
	if err != nil {
		_ = r.reject([]byte(noResourcesData)) // The sender may have abandoned the request.
		return nil, fmt.Errorf("create its QP: %w", err)
	}
	return c.establish(&cfg, func(params hw.ConnParams) error {
		err := r.handshake.Accept(c.QP, params)
		r.isAbandoned = errors.As(err, new(*hw.RejectError)) ||
			errors.Is(err, hw.ErrTimeout) || errors.Is(err, hw.ErrDisconnected) || errors.Is(err, hw.ErrUnreachable)
		return err
	})
}

// Reject rejects the request. The peer's Dial fails with [hw.ErrRefused], and its
// [hw.RejectError] carries reason, up to [hw.MaxRejectData] bytes, as private data.
func (r *Request) Reject(reason []byte) error {
	if r.isDecided.Swap(true) {
		return errAlreadyDecided
	}
	return r.reject(reason)
}

func (r *Request) reject(reason []byte) error {
	err := checkPrivateData(reason, hw.MaxRejectData)
	if err == nil {
		err = r.handshake.Reject(reason)
	}
	return errors.Join(err, r.handshake.Close())
}

// RejectNoResources rejects a request for lack of memory or descriptors. The peer's Dial
// fails with the reason [hw.RejectNoResources].
func (r *Request) RejectNoResources() error { return r.Reject([]byte(noResourcesData)) }

// noResourcesData encodes [hw.RejectNoResources] as private data, because librdmacm sends
// no reject reason other than [hw.RejectRefused].
const noResourcesData = "dpeng: no resources"

// decodeRejectReason converts a rejection that carries noResourcesData to
// [hw.RejectNoResources]. It returns any other err unchanged.
func decodeRejectReason(err error) error {
	if r, ok := errors.AsType[*hw.RejectError](err); ok && bytes.HasPrefix(r.PrivateData, []byte(noResourcesData)) {
		return &hw.RejectError{Reason: hw.RejectNoResources}
	}
	return err
}
