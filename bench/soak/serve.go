package soak

import (
	"context"
	"net"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness/control"
)

const (
	// spareConnections is how many control connections a node accepts beyond its peers' own.
	spareConnections = 16
	peerPollInterval = 5 * time.Millisecond
)

// acceptPeers serves the connections that the peers initiate, until ctx is done.
func (n *node) acceptPeers(ctx context.Context) {
	limit := 2*len(n.links)*n.QPs + spareConnections
	err := control.Serve(ctx, n.local.Listener, limit, n.engine.System().Logger(), func(conn net.Conn) {
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if ctl, first, err := protocol.Accept(ctx, conn); err == nil {
			defer ctl.Close()
			n.servePeer(ctl, first.Hello)
		}
	})
	if err != nil {
		n.abort(Error, err.Error())
	}
}

// servePeer is the target of each generation of one of a peer's connection slots. It does
// not report the loss of ctl: the connections that this host initiates detect a lost peer.
func (n *node) servePeer(ctl *controlConn, peerHello *hello) {
	ctl.Send(message{Hello: &n.hello})
	if peerHello == nil || n.links[peerHello.Host] == nil {
		return
	}
	link := n.links[peerHello.Host]
	link.openCount.Inc()
	defer link.openCount.Dec()
	link.acceptedCount.Inc()
	for err := link.checkHello(peerHello); err == nil; {
		var m message
		m, err = ctl.Receive(context.Background(), 2*n.Wait+3*n.Stall)
		if err != nil || m.Open == nil || m.Open.ID.From != link.peer || m.Open.ID.To != n.local.Index {
			return
		}
		err = n.newConnection(link, target, m.Open.ID).runTarget(link.ctx, ctl, m.Open.Address)
	}
}

// waitForPeers waits up to Stall until every peer has received this host's ShuttingDown, so
// that none reports it as lost. With includeLatePeers it also waits for the peers that
// have not yet made all their connections.
func (n *node) waitForPeers(includeLatePeers bool) {
	deadline := time.Now().Add(n.Stall)
	for _, l := range n.links {
		for time.Now().Before(deadline) && (l.openCount.Load() > 0 || includeLatePeers && !l.hasFailed() && l.acceptedCount.Load() < int64(n.QPs)) {
			time.Sleep(peerPollInterval)
		}
	}
}
