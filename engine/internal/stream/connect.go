package stream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
)

const inlineSize = 64

// connect allocates a connection's memory and calls establish, which dials or accepts.
func connect(e *engine.Engine, p Protocol, cfg Config, establish func(engine.ConnConfig) (*engine.Conn, error)) (*Conn, error) {
	c := &Conn{
		engine: e, domain: cfg.Domain, window: uint64(cfg.Window), maxMessageSize: e.Info().Limits.MaxMessageSize,
		lingerTimeout: cmp.Or(max(cfg.KeepAlive, 0), engine.DefaultKeepAlive),
		done:          make(chan struct{}), released: make(chan struct{}), progress: newSignal(),
	}
	c.poster.batchPosted.L = &c.mu
	c.stagingPool, _ = pool.New(cfg.Domain, pool.Config{Limit: stagingPoolLimit, MaxBuffer: stagingBufferSize}) // The sizes are valid.
	c.calls.chunkSize, c.calls.postedLimit = softwareChunkSize, softwarePostedLimit
	if !e.Info().Software {
		c.maxInlineSize, c.calls.chunkSize, c.calls.postedLimit = inlineSize, math.MaxInt, math.MaxInt
	}
	depth := 0
	if p == Messages {
		depth = callDepth
	}
	err := c.allocateBuffers(cfg, depth)
	if err == nil {
		connConfig := cfg.connConfig()
		connConfig.QPSize = hw.QPSize{SendDepth: recvDepth + depth, RecvDepth: recvDepth, SendSGEs: 1, Inline: inlineSize}
		connConfig.PrivateData = handshakeData{cfg.Window, c.recvMR.Remote()}.encode(p)
		connConfig.Prepare, connConfig.Drain = c.prepare, c.drain
		_, err = establish(connConfig)
	}
	if err == nil {
		err = c.start(p)
	}
	if err != nil {
		return nil, errors.Join(err, c.release())
	}
	return c, nil
}

func (c *Conn) allocateBuffers(cfg Config, depth int) (err error) {
	if c.recvMR, err = cfg.Domain.Alloc(cfg.Window, hw.LocalWrite|hw.RemoteWrite); err != nil {
		return err
	}
	if c.sendMR, err = cfg.Domain.Alloc(cfg.Window+depth*wordSize, hw.LocalWrite); err != nil {
		return err
	}
	c.in.callMu, c.in.ready = newCancelableMutex(), newSignal()
	c.out.callMu, c.out.ready, c.out.lkey = newCancelableMutex(), newSignal(), c.sendMR.SGE(0, 0).LKey
	c.calls.slots, c.calls.atomicResults = make([]slot, depth), c.sendMR.Bytes()[cfg.Window:]
	return nil
}

// prepare implements [engine.ConnConfig].Prepare: it starts the completion handler and
// posts the receives.
func (c *Conn) prepare(conn *engine.Conn) (err error) {
	c.conn = conn
	if c.handler, err = c.engine.Spawn(c.handleMessage); err != nil {
		return err
	}
	if err := conn.SendCQ.Subscribe(c.handler); err != nil {
		return err
	}
	_, err = conn.PostRecv(emptyReceives[:])
	return err
}

// start applies the peer's handshake data. The smaller window is used in both directions.
func (c *Conn) start(p Protocol) error {
	peer, ok := decodeHandshakeData(p, c.conn.Peer().PrivateData)
	if !ok {
		return fmt.Errorf("%v: %w: private data is %.8q, expected %q", c.conn.RemoteAddr(), ErrProtocol, c.conn.Peer().PrivateData, p)
	}
	_, attr, _ := c.conn.Query() // The QP may be closed already; the bytes that it received remain readable.
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return ErrClosed
	}
	c.window = min(c.window, uint64(peer.window))
	c.in.ring, c.out.ring, c.out.peerRing = c.recvMR.Bytes()[:c.window], c.sendMR.Bytes()[:c.window], peer.ring
	c.out.isSharedMemory = c.engine.Info().Software && !attr.Path.Global
	c.poster.credits += recvDepth
	c.started = true
	return nil
}

// Dial connects to a listener of the same protocol.
func Dial(ctx context.Context, e *engine.Engine, address string, p Protocol, cfg Config) (*Conn, error) {
	if err := cfg.applyDefaults(e); err != nil {
		return nil, err
	}
	c, err := connect(e, p, cfg, func(cfg engine.ConnConfig) (*engine.Conn, error) { return e.DialWith(ctx, address, cfg) })
	if err != nil {
		return nil, annotateDialError(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.poster.peerReady, c.poster.sendInitialMessage = true, true
	c.post()
	return c, nil
}

// wrongProtocolRejectData is the private data of the REJ for a request of another
// protocol.
const wrongProtocolRejectData = "dpeng: wrong protocol"

// annotateDialError adds ErrProtocol to err if the listener rejected the protocol.
func annotateDialError(err error) error {
	if reject, ok := errors.AsType[*hw.RejectError](err); ok && bytes.HasPrefix(reject.PrivateData, []byte(wrongProtocolRejectData)) {
		return fmt.Errorf("%w: %w: both ends must use the same one of packages blocking and netconn", err, ErrProtocol)
	}
	return err
}
