package hw

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"
)

// A Connector connects RC QPs by address, as RDMA-CM does. A [Device] with its own
// connection manager implements it. On any other device, the engine runs a connection
// manager over QP1.
type Connector interface {
	// Resolve finds the port and GID that lead to a service, for
	// [Handshake.Connect]. It fails with [ErrUnreachable] if none does.
	Resolve(ctx context.Context, service netip.AddrPort) (Handshake, error)
	// Listen binds a service port, or any free one for port 0. An unspecified address
	// stands for all of the device's addresses, IPv4 and IPv6. A port that is already bound
	// gives [ErrAddrInUse]. At most backlog requests wait for Next.
	Listen(service netip.AddrPort, backlog int) (Listener, error)
}

// A Listener receives the requests for a service.
type Listener interface {
	// Addr returns the service's address, with the bound port.
	Addr() netip.AddrPort
	// Next waits for a request, for [Handshake.Accept] or [Handshake.Reject].
	Next(ctx context.Context) (Handshake, error)
	// Close rejects the requests that Next has not returned, and makes blocked calls of
	// Next return [ErrClosed]. Established connections stay open.
	Close() error
}

// A Handshake is one side of a connection, from route resolution to disconnection, like an
// rdma_cm_id. Its owner must close it, even after an error.
type Handshake interface {
	// Route returns the port and GID for the QP, and the addresses of both sides.
	Route() Route
	// Peer returns the peer's parameters. They are valid at once for an incoming request,
	// and otherwise after Connect has succeeded. The depths are from the peer's point of
	// view.
	Peer() Offer

	// Connect sends a request, moves qp to [StateRTS], and confirms. It fails with a
	// [*RejectError], [ErrTimeout], [ErrUnreachable] or ctx's cause.
	Connect(ctx context.Context, qp ConnQP, params ConnParams) error
	// Accept moves qp to [StateRTS] and replies to a request. It does not wait for the
	// peer: params.Established or params.Ended reports the result.
	Accept(qp ConnQP, params ConnParams) error
	// Reject rejects a request, with up to [MaxRejectData] bytes of data for the peer.
	Reject(data []byte) error

	// Close disconnects, cancels a Connect, or rejects a request that has no reply yet. It
	// does not modify the QP, and does not wait for the peer or for a callback, so a
	// callback may call it.
	Close() error
}

// A Route is what the addresses of a connection resolve to.
type Route struct {
	Port, GIDIndex int
	Local, Remote  netip.AddrPort
}

// A ConnQP is what a [Handshake] needs of an RC QP in [StateInit].
type ConnQP interface {
	Num() QPN
	Modify(to State, attr QPAttr) error
}

// The maximum bytes of private data in a request, an accept and a reject.
const (
	MaxRequestData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// An Offer holds the connection parameters that one side sends to the other.
type Offer struct {
	// PrivateData is for the application. Its length is not transmitted, so it arrives
	// padded with zeros.
	PrivateData []byte
	// ResponderResources is the number of the peer's reads and atomics that this side
	// serves concurrently, and InitiatorDepth the number of its own that it keeps
	// outstanding. A connection uses the smaller of one side's InitiatorDepth and the
	// other's ResponderResources.
	ResponderResources, InitiatorDepth int
}

// ConnParams are one side's settings for a connection. Zero values are not replaced by
// defaults.
type ConnParams struct {
	Offer
	SRQ bool // the QP receives from an SRQ
	MTU MTU  // for Connect: if not zero, the largest to ask for

	// Timeout is how long Connect waits for a reply.
	Timeout time.Duration
	// KeepAlive, if not zero, is the time after which a silent peer is reported as lost.
	KeepAlive time.Duration

	// ACKTimeout, Retries and RNRRetries are [QPAttr].Timeout, Retries and RNRRetries of
	// the local QP. The peer may lower RNRRetries.
	ACKTimeout          time.Duration
	Retries, RNRRetries int

	// Established is called when the peer has confirmed an Accept. Ended is called
	// if the connection ends other than by Close, once Connect or Accept has
	// succeeded: with [ErrDisconnected], [ErrTimeout] or a [*RejectError]. Each is
	// called at most once, in this order, and with no lock held.
	Established func()
	Ended       func(cause error)
}

// Errors with which a connection fails or closes.
var (
	// ErrNoListener means that the peer replied, but nothing listens on the service port.
	ErrNoListener = errors.New("nothing listens there")
	// ErrRefused means that the peer's application rejected the request.
	ErrRefused = errors.New("refused by the peer")
	// ErrTimeout means that the peer did not respond within the timeout.
	ErrTimeout = errors.New("the peer does not answer")
	// ErrDisconnected means that the peer closed the connection.
	ErrDisconnected = errors.New("disconnected by the peer")
	// ErrPeerLost means that the peer's host reported that its process or QP no longer
	// exists: it exited, crashed or was restarted.
	ErrPeerLost = errors.New("peer lost")
	// ErrAddrInUse means that another listener has the service port.
	ErrAddrInUse = errors.New("address in use")
)

// A RejectReason is the InfiniBand code for why a request was rejected.
type RejectReason uint16

// The usual reasons.
const (
	RejectNoQP         RejectReason = 1
	RejectNoResources  RejectReason = 3
	RejectTimeout      RejectReason = 4
	RejectUnsupported  RejectReason = 5
	RejectBadID        RejectReason = 6
	RejectNoListener   RejectReason = 8
	RejectBadTransport RejectReason = 9
	RejectStale        RejectReason = 10
	RejectBadGID       RejectReason = 12
	RejectBadMTU       RejectReason = 26
	RejectFewReads     RejectReason = 27
	RejectRefused      RejectReason = 28
)

var rejectReasons = map[RejectReason]string{
	RejectNoQP:         "the peer has no QP to spare",
	RejectNoResources:  "the peer is out of resources, or its backlog is full",
	RejectTimeout:      "the peer gave up waiting",
	RejectUnsupported:  "the peer does not support the request",
	RejectBadID:        "the peer knows no such connection",
	RejectNoListener:   ErrNoListener.Error(),
	RejectBadTransport: "the peer does not offer that type of QP",
	RejectStale:        "the peer still has a connection to this QP",
	RejectBadGID:       "the peer does not have that GID",
	RejectBadMTU:       "the peer's MTU is smaller",
	RejectFewReads:     "too few responder resources",
	RejectRefused:      ErrRefused.Error(),
}

func (r RejectReason) String() string {
	if text, ok := rejectReasons[r]; ok {
		return text
	}
	return fmt.Sprintf("reason %d", uint16(r))
}

// A RejectError is the peer's rejection. With the matching reason, it is also
// [ErrNoListener] or [ErrRefused].
type RejectError struct {
	Reason      RejectReason
	PrivateData []byte // padded with zeros
}

func (e *RejectError) Error() string { return "rejected: " + e.Reason.String() }

// Is implements matching for [errors.Is].
func (e *RejectError) Is(target error) bool {
	return target == ErrNoListener && e.Reason == RejectNoListener || target == ErrRefused && e.Reason == RejectRefused
}
