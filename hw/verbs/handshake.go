//go:build verbs && cgo

package verbs

import (
	"context"
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type stage uint8

const (
	stageResolved   stage = iota // or still resolving the address
	stageRequested               // the peer's REQ has arrived
	stageConnecting              // Connect, Accept or Reject has been called
	stageAccepted
	stageEstablished
	stageDisconnecting // closed, while the kernel retransmits the DREQ
)

var (
	errHandshakeClosed = fmt.Errorf("connection: %w", hw.ErrClosed)
	errAlreadyStarted  = fmt.Errorf("%w: the connection request has already been sent, accepted or rejected", hw.ErrInvalid)
)

// A handshake is one rdma_cm_id. The kernel sends no keep-alive, so only an unacknowledged
// work request detects a dead peer.
type handshake struct {
	device   *device
	route    hw.Route
	stepDone chan struct{} // signaled when an asynchronous step succeeds
	done     chan struct{} // closed when cause is set

	// Guarded by connector.mu.
	id     ibv.ID
	stage  stage
	peer   hw.Offer
	params hw.ConnParams
	cause  error
}

func (d *device) newHandshake() *handshake {
	return &handshake{device: d, stepDone: make(chan struct{}, 1), done: make(chan struct{})}
}

func (h *handshake) Route() hw.Route { return h.route }

func (h *handshake) Peer() hw.Offer {
	h.device.cm.mu.Lock()
	defer h.device.cm.mu.Unlock()
	return h.peer
}

// withLock runs f with connector.mu held. If the handshake has terminated, it returns h.cause
// instead.
func (h *handshake) withLock(f func() error) error {
	h.device.cm.mu.Lock()
	defer h.device.cm.mu.Unlock()
	if h.cause != nil {
		return h.cause
	}
	return f()
}

// runStep calls start with connector.mu held, and waits for the resulting CM event.
func (h *handshake) runStep(ctx context.Context, start func() error) error {
	if err := h.withLock(start); err != nil {
		return err
	}
	select {
	case <-h.stepDone:
		return nil
	case <-h.done:
		return h.cause
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (h *handshake) handleEvent(e *ibv.CMEvent) (callback func()) {
	if err := h.device.errorFromEvent(e); err != nil {
		return h.terminate(err)
	}
	switch e.Kind {
	case ibv.Response:
		h.peer = e.Peer
		fallthrough
	case ibv.AddrResolved, ibv.RouteResolved:
		trySignal(h.stepDone)
	case ibv.Established:
		if h.stage == stageAccepted {
			h.stage = stageEstablished
			return h.params.Established
		}
	default:
	}
	return nil
}

// terminate destroys the ID, which also makes the kernel reply to a peer's DREQ.
func (h *handshake) terminate(cause error) (callback func()) {
	h.device.cm.destroyID(&h.id)
	if ended := h.params.Ended; h.setCause(cause) && h.stage >= stageAccepted && ended != nil && !errors.Is(cause, hw.ErrClosed) {
		return func() { ended(cause) }
	}
	return nil
}

// setCause records cause, and reports whether it is the first.
func (h *handshake) setCause(cause error) bool {
	if h.cause != nil {
		return false
	}
	h.cause = cause
	close(h.done)
	return true
}

// beginExchange validates h.stage and params, and stores params.
func (h *handshake) beginExchange(expectedStage stage, params hw.ConnParams, maxDataSize int) error {
	reads := h.device.info.Limits.MaxRDAtomic
	switch {
	case h.stage != expectedStage:
		return errAlreadyStarted
	case len(params.PrivateData) > maxDataSize:
		return fmt.Errorf("%w: PrivateData has %d bytes, expected at most %d", hw.ErrLimit, len(params.PrivateData), maxDataSize)
	case max(params.ResponderResources, params.InitiatorDepth) > reads:
		return fmt.Errorf("%w: ResponderResources is %d and InitiatorDepth %d, but the device supports at most %d",
			hw.ErrLimit, params.ResponderResources, params.InitiatorDepth, reads)
	}
	h.stage, h.params = stageConnecting, params
	return nil
}

func (h *handshake) Connect(ctx context.Context, qp hw.ConnQP, params hw.ConnParams) error {
	ctx, cancel := context.WithTimeoutCause(ctx, params.Timeout, hw.ErrTimeout)
	defer cancel()
	qpn := qp.Num()
	err := h.runStep(ctx, func() error {
		if err := h.beginExchange(stageResolved, params, hw.MaxRequestData); err != nil {
			return err
		}
		if err := h.id.SetACKTimeout(params.ACKTimeout); err != nil {
			return fmt.Errorf("set the ACK timeout to %v: %w", params.ACKTimeout, err)
		}
		return h.id.ResolveRoute(resolveTimeout)
	})
	if err != nil {
		return err
	}
	err = h.runStep(ctx, func() error {
		if pathMTU := h.id.RouteInfo().MTU; params.MTU != 0 && params.MTU < pathMTU {
			return fmt.Errorf("%w: MTU is %d, but the kernel connects at the path's MTU of %d: lower the interface's MTU instead", hw.ErrInvalid, params.MTU, pathMTU)
		}
		return h.id.Connect(qpn, params)
	})
	if err != nil {
		return err
	}
	return h.connectQP(qp, stageEstablished, func(hw.ConnParams) error { return h.id.Establish() })
}

func (h *handshake) Accept(qp hw.ConnQP, params hw.ConnParams) error {
	if err := h.withLock(func() error { return h.beginExchange(stageRequested, params, hw.MaxAcceptData) }); err != nil {
		return err
	}
	qpn := qp.Num()
	return h.connectQP(qp, stageAccepted, func(negotiated hw.ConnParams) error { return h.id.Accept(qpn, negotiated) })
}

// connectQP moves qp to RTS, and then calls notifyPeer with the negotiated read depths.
func (h *handshake) connectQP(qp hw.ConnQP, next stage, notifyPeer func(hw.ConnParams) error) error {
	attr, params := hw.NewQPAttr(hw.Endpoint{}, hw.Endpoint{}), hw.ConnParams{}
	err := h.withLock(func() error {
		params = h.params
		params.ResponderResources = min(params.ResponderResources, h.peer.InitiatorDepth)
		params.InitiatorDepth = min(params.InitiatorDepth, h.peer.ResponderResources)
		return h.id.QueryQPAttr(&attr)
	})
	if err != nil {
		return err
	}
	attr.ResponderResources, attr.InitiatorDepth = params.ResponderResources, params.InitiatorDepth
	attr.Timeout, attr.Retries, attr.RNRRetries = params.ACKTimeout, params.Retries, min(params.RNRRetries, attr.RNRRetries)
	for _, to := range []hw.State{hw.StateInit, hw.StateRTR, hw.StateRTS} { // INIT is repeated to set the route's P_Key index.
		if err := qp.Modify(to, attr); err != nil {
			return err
		}
	}
	return h.withLock(func() error {
		err := notifyPeer(params)
		if err == nil {
			h.stage = next
		}
		return err
	})
}

func (h *handshake) Reject(data []byte) error {
	return h.withLock(func() error {
		if err := h.beginExchange(stageRequested, hw.ConnParams{PrivateData: data}, hw.MaxRejectData); err != nil {
			return err
		}
		return h.id.Reject(data)
	})
}

func (h *handshake) Close() error {
	h.device.cm.mu.Lock()
	defer h.device.cm.mu.Unlock()
	h.close()
	return nil
}

func (h *handshake) close() {
	if !h.setCause(errHandshakeClosed) {
		return
	}
	if h.stage == stageEstablished && h.id.Disconnect() == nil {
		h.stage = stageDisconnecting // The DISCONNECTED event, on a DREP or a timeout, destroys the ID.
	} else {
		h.device.cm.destroyID(&h.id)
	}
}
