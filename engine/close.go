package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dpeng/dpeng/internal/recovery"
)

// handlerCloseTimeout is how long a Close called from a handler waits for handlers to
// return. It waits at all because the calling handler may belong to another engine.
const handlerCloseTimeout = 100 * time.Millisecond

// Close closes every connection as its own Close would, and waits until the peers have
// received the data written through packages blocking and netconn. It then flushes every
// QP, lets the subscribers handle every completion, and frees the engine's actors,
// goroutines, descriptors and memory. It returns an error if a connection lost data.
//
// If ctx ends first, Close aborts the remaining connections and returns ctx's cause. The
// other resources are freed once no handler is running, because a handler may be using the
// memory. Calling Close again waits again.
//
// A handler or an alarm's callback may call Close. Close then returns once the connections
// are closed, and the other resources are freed after the caller has returned.
func (e *Engine) Close(ctx context.Context) error {
	e.mu.Lock()
	if !e.isClosing {
		e.isClosing = true
		go e.shutDown()
	}
	e.mu.Unlock()

	if !waitUntilClosed(ctx, e.disconnected) {
		e.abortDrain(context.Cause(ctx))
		return fmt.Errorf("close engine: still waiting for peers: %w", context.Cause(ctx))
	}
	isInHandler := recovery.IsInHandler()
	if isInHandler {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, handlerCloseTimeout)
		defer cancel()
	}
	switch {
	case waitUntilClosed(ctx, e.released):
		return errors.Join(e.disconnectErr, e.releaseErr)
	case isInHandler:
		return e.disconnectErr
	}
	return errors.Join(e.disconnectErr, fmt.Errorf("close engine: still waiting for handlers: %w", context.Cause(ctx)))
}

// waitUntilClosed waits until channel is closed or ctx ends, and reports whether channel is closed.
func waitUntilClosed(ctx context.Context, channel <-chan struct{}) bool {
	select {
	case <-channel:
	case <-ctx.Done():
	}
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

func (e *Engine) shutDown() {
	e.disconnectErr = e.disconnectAll()
	close(e.disconnected)
	e.releaseErr = errors.Join(e.closeCQs(), e.releaseResources())
	close(e.released)
}

// disconnectAll closes the listeners, agents, connections and QPs. It waits for no handler.
func (e *Engine) disconnectAll() (err error) {
	e.pendingCreates.Wait()
	for _, closer := range snapshotRegistry(e, e.closers) {
		err = errors.Join(err, closer.Close())
	}
	err = errors.Join(err, e.drainConns())
	for _, q := range snapshotRegistry(e, e.qps) {
		err = errors.Join(err, q.Close())
	}
	if e.manager != nil {
		e.manager.Close()
	}
	return err
}

// drainConns calls each connection's [ConnConfig].Drain, concurrently.
func (e *Engine) drainConns() error {
	conns := snapshotRegistry(e, e.conns)
	errs := make([]error, len(conns))
	var draining sync.WaitGroup
	for i, c := range conns {
		c.mu.Lock()
		drain := c.drain
		c.mu.Unlock()
		if drain == nil {
			continue
		}
		draining.Go(func() {
			if reason := recovery.RunCallback(e.config.Logger, "ConnConfig.Drain panicked", func() { errs[i] = drain(e.drainContext) }); reason != nil {
				errs[i] = fmt.Errorf("connection to %v: ConnConfig.Drain panicked: %v", c.RemoteAddr(), reason)
			}
		})
	}
	draining.Wait()
	return errors.Join(errs...)
}

// closeCQs closes the CQs, and waits until every completion and event has been delivered.
func (e *Engine) closeCQs() (err error) {
	cqs := snapshotRegistry(e, e.cqs)
	for _, c := range cqs {
		err = errors.Join(err, c.Close())
	}
	for _, c := range cqs {
		<-c.Done()
	}
	e.eventSenders.Wait()
	return err
}

// releaseResources stops the pollers and actors, and closes the device.
func (e *Engine) releaseResources() (err error) {
	if e.pollers != nil {
		err = e.pollers.Stop()
	}
	e.stopActors()
	for _, p := range e.ports {
		err = errors.Join(err, e.system.Root.StopFuture(p.PID()).Wait())
	}
	if e.config.System == nil {
		e.system.Shutdown()
	}
	return errors.Join(err, e.device.Close())
}
