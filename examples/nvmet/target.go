package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
)

// A target is one subsystem with one namespace, and its discovery service.
type target struct {
	engine  *engine.Engine
	volume  *volume
	nqn     string
	hosts   []string // the allowed NQNs; empty allows any host
	log     *slog.Logger
	buffers *pool.Pool
	// canInvalidate is set if the device supports send with invalidate. Otherwise the host
	// invalidates its own keys.
	canInvalidate bool

	mu          sync.Mutex // guards the fields below and each controller's state; never held during disk I/O
	controllers map[uint16]*controller
	lastID      uint16
}

func (t *target) allows(host string) bool { return len(t.hosts) == 0 || slices.Contains(t.hosts, host) }

// The reasons to reject a connection.
const (
	rejectFormat      = 2
	rejectQueueID     = 3
	rejectQueueSize   = 4
	rejectNoResources = 6
	rejectReadDepth   = 7
)

// serve accepts one connection per NVMe queue until ctx is canceled, and returns after all
// connections have closed.
func (t *target) serve(ctx context.Context, listener *engine.Listener) (err error) {
	if t.buffers, err = pool.New(t.engine, pool.Config{MaxBuffer: maxTransfer}); err != nil {
		return err
	}
	t.controllers, t.canInvalidate = map[uint16]*controller{}, t.engine.Info().Caps.Has(hw.CapInvalidate)
	var queues sync.WaitGroup
	open := make(chan struct{}, maxQueues)
	for {
		r, err := listener.Next(ctx)
		if err != nil {
			queues.Wait()
			if ctx.Err() != nil {
				err = nil
			}
			return errors.Join(err, t.buffers.Close())
		}

		var privateData [8]byte
		copy(privateData[:], r.PrivateData)
		id, size := le.Uint16(privateData[2:]), int(le.Uint16(privateData[6:]))+1
		switch {
		case le.Uint16(privateData[:]) != 0:
			t.reject(r, rejectFormat)
		case id > maxIOQueues:
			t.reject(r, rejectQueueID)
		case size < 2 || size > maxQueueSize:
			t.reject(r, rejectQueueSize)
		case r.ResponderResources == 0: // The target reads the host's memory.
			t.reject(r, rejectReadDepth)
		case len(open) == cap(open):
			t.reject(r, rejectNoResources)
		default:
			open <- struct{}{}
			queues.Go(func() {
				defer func() { <-open }()
				if err := t.serveQueue(ctx, r, id, size); err != nil {
					t.log.Warn("queue failed", "peer", r.RemoteAddr, "queue", id, "error", err)
				}
			})
		}
	}
}

func (t *target) reject(r *engine.Request, reason byte) {
	if r.Reject([]byte{0, 0, reason, 0}) == nil {
		t.log.Warn("connection rejected", "peer", r.RemoteAddr, "reason", reason)
	}
}
