package soak

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/hw"
)

// A link is a host's traffic with one peer. A failure stops only that link.
type link struct {
	node   *node
	peer   int
	ctx    context.Context
	cancel context.CancelFunc

	address       atomic.String           // the peer's control address; empty while the child restarts
	firstFailure  atomic.Pointer[Failure] // nil unless the link has failed
	restarts      atomic.Uint64           // how often the child has been killed
	commonCaps    atomic.Uint32           // the hw.Caps that both devices have
	acceptedCount atomic.Int64            // control connections accepted from the peer
	openCount     atomic.Int64            // of those, the ones still open

	// Guarded by node.mu.
	result  Link
	samples *hdrhistogram.PackedHistogram
}

func (n *node) newLink(ctx context.Context, peer int, address string) *link {
	l := &link{node: n, peer: peer, result: Link{From: n.name(n.local.Index), To: n.name(peer)}, samples: hlog.NewPacked()}
	l.ctx, l.cancel = context.WithCancel(ctx)
	l.address.Store(address)
	return l
}

func (l *link) caps() hw.Caps { return hw.Caps(l.commonCaps.Load()) }

func (l *link) addCounts(counts Counts, samples []time.Duration) {
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	l.result.add(counts)
	for _, sample := range samples {
		hlog.Record(n.samples, sample, 1)
		_ = l.samples.RecordValue(int64(sample)) // The histogram's range covers every duration.
	}
}

// fail records each non-nil failure, and stops the link if there is one.
func (l *link) fail(failures ...*Failure) {
	for _, f := range failures {
		if f != nil {
			l.firstFailure.CompareAndSwap(nil, f)
			l.node.recordFailure(*f)
			l.node.mu.Lock()
			l.result.Failed = true
			l.node.mu.Unlock()
			l.cancel()
		}
	}
}

func (l *link) hasFailed() bool {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	return l.result.Failed
}

// run runs the connection slots until the link stops. Each slot calls dialed.Done after its
// first dial, and then waits for node.loadStarted.
func (l *link) run(dialed *sync.WaitGroup) {
	var slots sync.WaitGroup
	for index := range l.node.QPs {
		slots.Go(func() { l.runConnectionSlot(index, sync.OnceFunc(dialed.Done)) })
	}
	slots.Wait()
	<-l.node.loadStarted
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	l.result.Elapsed = max(time.Since(l.node.result.Start), 1)
}

// runConnectionSlot dials the peer and runs generations, and redials after the child is killed.
func (l *link) runConnectionSlot(index int, dialed func()) {
	defer dialed()
	n := l.node
	next := connectionID{Seed: n.Seed, From: n.local.Index, To: l.peer, Index: index}
	for l.ctx.Err() == nil {
		ctl, restarts, err := l.dial()
		if err == nil {
			dialed()
			<-n.loadStarted
			err = l.runGenerations(ctl, &next)
			ctl.Close()
		}
		switch {
		case err == nil || errors.Is(err, l.ctx.Err()):
		case l.restarts.Load() != restarts:
			l.addCounts(Counts{Broken: 1}, nil)
		case l.ctx.Err() == nil:
			l.fail(&Failure{Kind: Error, Host: l.result.From, Seed: n.Seed, From: l.result.From, To: l.result.To, Detail: err.Error()})
		}
	}
}

// runGenerations initiates one connection after another, until the link stops or ctl fails.
func (l *link) runGenerations(ctl *controlConn, next *connectionID) error {
	for l.ctx.Err() == nil {
		c := l.node.newConnection(l, initiator, *next)
		l.addCounts(Counts{Reconnects: min(next.Generation, 1)}, nil)
		next.Generation++
		peerShuttingDown, err := c.runInitiator(l.ctx, ctl)
		if err != nil {
			return err
		}
		if peerShuttingDown {
			l.cancel()
		}
	}
	return nil
}

// dial connects to the peer and exchanges hello messages. restarts identifies the child
// that it reached: if l.restarts changes from that value, a kill explains an error.
func (l *link) dial() (ctl *controlConn, restarts uint64, err error) {
	ctl, err = protocol.DialWithRetry(l.ctx, l.node.Wait, func() string {
		restarts = l.restarts.Load()
		return l.address.Load()
	})
	if err != nil {
		return nil, l.restarts.Load(), err
	}
	ctl.Send(message{Hello: &l.node.hello})
	reply, err := ctl.Receive(l.ctx, l.node.Wait)
	if err == nil {
		err = l.checkHello(reply.Hello)
	}
	if err != nil {
		ctl.Close()
		return nil, restarts, err
	}
	return ctl, restarts, nil
}

// checkHello checks that peerHello comes from l.peer and has compatible settings, and stores
// the capabilities that both devices have.
func (l *link) checkHello(peerHello *hello) error {
	switch local := &l.node.hello; {
	case peerHello == nil:
		return protocol.Violationf("its first message is not Hello")
	case peerHello.Settings != local.Settings:
		return fmt.Errorf("the peer runs with %.100q, and this host with %q: give every host the same command", peerHello.Settings, local.Settings)
	case peerHello.Host != l.peer:
		return fmt.Errorf("the peer is host %d of the list, expected host %d", peerHello.Host+1, l.peer+1)
	case peerHello.LinkLayer != local.LinkLayer:
		return fmt.Errorf("the peer's port is %v, and this host's is %v", peerHello.LinkLayer, local.LinkLayer)
	default:
		l.commonCaps.Store(uint32(local.Caps & peerHello.Caps))
		return nil
	}
}
