package engine

import (
	"cmp"
	"errors"
	"sync"

	"github.com/dpeng/dpeng/hw"
)

// newConn creates the QP for handshake. If it succeeds, the Conn owns handshake.
func (e *Engine) newConn(handshake hw.Handshake, cfg *ConnConfig) (_ *Conn, err error) {
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	c := &Conn{engine: e, domain: cmp.Or(cfg.Domain, e.Domain), handshake: handshake, events: cfg.Events, confirmed: make(chan struct{}), done: make(chan struct{})}
	c.closeDone = sync.OnceFunc(func() { close(c.done) })
	if c.SendCQ = cfg.SendCQ; c.SendCQ == nil {
		if c.SendCQ, err = e.NewCQ(cfg.cqDepth()); err != nil {
			return nil, err
		}
		c.ownsCQ = true
	}
	c.RecvCQ = cmp.Or(cfg.RecvCQ, c.SendCQ)
	route := handshake.Route()
	c.QP, err = c.domain.newQP(QPConfig{
		SendCQ: c.SendCQ, RecvCQ: c.RecvCQ, SRQ: cfg.SRQ, QPSize: cfg.QPSize,
		Port: route.Port, GIDIndex: route.GIDIndex, Events: cfg.Events,
	}, c.handleQPClosing, c.handleQPClosed)
	if err != nil {
		if c.ownsCQ {
			err = errors.Join(err, c.SendCQ.Close())
		}
		return nil, err
	}
	addToRegistry(e, e.conns, c.Num(), c)
	return c, nil
}

// establish calls cfg.Prepare and then connectQP. If either fails or panics, it closes c,
// which also rejects the peer's request.
func (c *Conn) establish(cfg *ConnConfig, connectQP func(hw.ConnParams) error) (established *Conn, err error) {
	defer func() {
		if established == nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if cfg.Prepare != nil {
		if err := cfg.Prepare(c); err != nil {
			return nil, err
		}
	}
	params := cfg.connParams()
	params.Established, params.Ended = func() { close(c.confirmed) }, c.terminate
	if err := connectQP(params); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drain = cfg.Drain
	return c, nil
}
