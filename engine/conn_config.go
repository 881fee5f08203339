package engine

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/hw"
)

// DefaultKeepAlive is the default of [ConnConfig].KeepAlive.
const DefaultKeepAlive = 20 * time.Second

const (
	maxRetries    = 7
	maxACKTimeout = 2 * time.Hour // The largest encodable timeout is 2.4 hours.
)

// ConnConfig describes one side of a connection. The zero value is valid.
type ConnConfig struct {
	Domain *Domain // default Engine.Domain
	// SendCQ receives the completions. By default the connection has a CQ of its own,
	// which is deep enough for its queues and closes with it.
	SendCQ *cq.CQ
	RecvCQ *cq.CQ // default SendCQ
	SRQ    hw.SRQ // if set, replaces the QP's receive queue
	hw.QPSize

	// PrivateData is sent to the peer: up to [hw.MaxRequestData] bytes from Dial, and
	// [hw.MaxAcceptData] from Accept.
	PrivateData []byte
	// ResponderResources is the number of incoming RDMA reads and atomics that may be
	// outstanding, and InitiatorDepth the number of outgoing ones. The default is the
	// device's maximum, and a negative value means 0. The peer may lower both.
	ResponderResources, InitiatorDepth int
	// MTU is the largest path MTU that Dial requests. The default is the port's MTU. The
	// peer may lower it.
	MTU hw.MTU

	// Timeout is how long a peer may be silent during connection setup. The
	// default is 10 s.
	Timeout time.Duration
	// KeepAlive is how long an established connection tolerates a silent peer, whether
	// or not requests are outstanding. The default is 20 s. A negative value disables
	// the probes of an idle connection, which kernel devices never send.
	KeepAlive time.Duration
	// A request fails with [hw.RetryExceeded] after Retries+1 periods of ACKTimeout
	// without an acknowledgement. Retries is at most 7, the default; a negative value
	// means none. ACKTimeout defaults to KeepAlive/(Retries+1). An adapter rounds it up
	// to 4.096 µs times a power of two, and also retransmits at that interval.
	ACKTimeout time.Duration
	Retries    int
	// RNRRetries is how often a send is retried, up to 6 times, while the peer has no
	// receive posted. The default is [hw.RNRForever]; a negative value means never.
	RNRRetries int

	// Prepare, if set, is called before the peer can send, to subscribe to the CQs and
	// post receives. If it returns an error, Dial or Accept closes the connection and
	// fails. If it panics, the connection is closed and the panic propagates.
	Prepare func(*Conn) error
	// Drain, if set, is called by [Engine.Close] before it closes a connection that Dial
	// or Accept has established, to send a protocol's remaining data. It must return when
	// its context ends. Engine.Close returns its error, or a recovered panic as an error.
	Drain func(context.Context) error
	// Events, if set, receives a [*Disconnected] when the connection ends, and a
	// *qp.Event for each asynchronous event.
	Events *actor.PID
}

// Check returns the error that Accept on e would return before creating the QP.
func (c ConnConfig) Check(e *Engine) error { return c.applyDefaults(e, hw.MaxAcceptData) }

// applyDefaults sets the zero fields that the handshake uses to their defaults, and validates c.
func (c *ConnConfig) applyDefaults(e *Engine, maxDataSize int) error {
	maxRDAtomic := min(e.Info().Limits.MaxRDAtomic, math.MaxUint8)
	c.ResponderResources = max(cmp.Or(c.ResponderResources, maxRDAtomic), 0)
	c.InitiatorDepth = max(cmp.Or(c.InitiatorDepth, maxRDAtomic), 0)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Second)
	c.KeepAlive = max(cmp.Or(c.KeepAlive, DefaultKeepAlive), 0)
	c.Retries = max(cmp.Or(c.Retries, maxRetries), 0)
	c.RNRRetries = max(cmp.Or(c.RNRRetries, hw.RNRForever), 0)
	c.ACKTimeout = cmp.Or(c.ACKTimeout, min(cmp.Or(c.KeepAlive, DefaultKeepAlive)/time.Duration(min(c.Retries, maxRetries)+1), maxACKTimeout))
	switch {
	case c.Retries > maxRetries || c.RNRRetries > hw.RNRForever:
		return fmt.Errorf("%w: Retries is %d and RNRRetries %d, expected at most %d", hw.ErrInvalid, c.Retries, c.RNRRetries, maxRetries)
	case c.ACKTimeout < 0 || c.ACKTimeout > maxACKTimeout:
		return fmt.Errorf("%w: ACKTimeout is %v, expected 0 to %v", hw.ErrInvalid, c.ACKTimeout, maxACKTimeout)
	case c.Domain != nil && c.Domain.engine != e:
		return fmt.Errorf("%w: Domain belongs to another engine", hw.ErrInvalid)
	case max(c.ResponderResources, c.InitiatorDepth) > maxRDAtomic:
		return fmt.Errorf("%w: ResponderResources is %d and InitiatorDepth %d, but the device supports at most %d", hw.ErrLimit, c.ResponderResources, c.InitiatorDepth, maxRDAtomic)
	case c.MTU != 0 && !c.MTU.Valid():
		return fmt.Errorf("%w: MTU is %d, expected a power of two from 256 to 4096", hw.ErrInvalid, c.MTU)
	case c.Timeout < time.Millisecond || c.KeepAlive != 0 && c.KeepAlive < time.Millisecond:
		return fmt.Errorf("%w: Timeout is %v and KeepAlive %v, expected 1ms or more", hw.ErrInvalid, c.Timeout, c.KeepAlive)
	}
	return checkPrivateData(c.PrivateData, maxDataSize)
}

func checkPrivateData(data []byte, maxSize int) error {
	if len(data) > maxSize {
		return fmt.Errorf("%w: private data is %d bytes, expected at most %d", hw.ErrLimit, len(data), maxSize)
	}
	return nil
}

func (c *ConnConfig) connParams() hw.ConnParams {
	return hw.ConnParams{
		PrivateData: c.PrivateData, ResponderResources: c.ResponderResources, InitiatorDepth: c.InitiatorDepth,
		SRQ: c.SRQ != nil, MTU: c.MTU, Timeout: c.Timeout, KeepAlive: c.KeepAlive,
		ACKTimeout: c.ACKTimeout, Retries: c.Retries, RNRRetries: c.RNRRetries,
	}
}

// cqDepth returns the depth of a connection's own CQ.
func (c *ConnConfig) cqDepth() int {
	size := c.WithDefaults()
	if s, ok := c.SRQ.(*srq); ok {
		size.RecvDepth = s.depth
	}
	return max(size.SendDepth, 1) + max(size.RecvDepth, 1) // NewQP reports an invalid depth.
}
