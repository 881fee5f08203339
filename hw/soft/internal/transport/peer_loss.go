package transport

import (
	"fmt"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	// probeCount is how many probeIntervals pass between a validated report and the
	// failure. The port polls in each, even if this process was descheduled.
	probeCount    = 5
	probeInterval = hca.PeerLossDelay / probeCount
	// unconfirmedProbeCount makes probing outlast the ICMP rate limit of the peer's
	// kernel, by default one message per second.
	unconfirmedProbeCount = int(1200 * time.Millisecond / probeInterval)
	// unconfirmedProbeHoldoff is the minimum time between two starts of such probing.
	unconfirmedProbeHoldoff = 100 * time.Millisecond
)

// A lossProbe sends a probe packet every probeInterval after a report that a peer's port
// or QP does not exist. A packet from the peer cancels it.
type lossProbe struct {
	conns     []*conn // fail when remaining reaches 0; the first attached one sends the probes
	cause     error   // nil if the report was not validated: then no QP fails
	remaining int
	// cancelable is set once the receive queue has been empty, or after one interval.
	// Until then, a received packet may have been sent before the peer was lost.
	cancelable bool
	timer      hca.Timer
	stop       func() // removes the probe from its peer or conn
}

func (p *Port) startProbe(conns []*conn, cause error, stop func()) *lossProbe {
	probe := &lossProbe{conns: conns, cause: cause, remaining: probeCount, stop: stop}
	probe.timer.Fire = func() { p.runProbe(probe) }
	if cause == nil {
		probe.remaining, probe.cancelable = unconfirmedProbeCount, true
		p.hca.StartTimer(&probe.timer, 0)
	} else {
		p.newProbes = append(p.newProbes, probe)
		p.hca.StartTimer(&probe.timer, probeInterval)
	}
	return probe
}

func (p *Port) markProbesCancelable() {
	for _, probe := range p.newProbes {
		probe.cancelable = true
	}
	p.newProbes = nil
}

func (p *Port) runProbe(probe *lossProbe) {
	defer p.flush()
	if !probe.cancelable {
		probe.cancelable = true
		p.newProbes = slices.DeleteFunc(p.newProbes, func(other *lossProbe) bool { return other.cancelable || !other.timer.Running() })
	}
	probe.conns = slices.DeleteFunc(probe.conns, (*conn).isDetached)
	if probe.remaining--; probe.remaining > 0 && len(probe.conns) > 0 {
		probe.conns[0].sendProbe()
		p.hca.StartTimer(&probe.timer, probeInterval)
		return
	}
	if probe.stop(); probe.cause != nil {
		for _, c := range probe.conns {
			c.qp.FailPeerLost(probe.cause)
		}
	}
}

// sendProbe sends a zero-length write with the last acknowledged PSN. A responder
// acknowledges that duplicate without executing it.
func (c *conn) sendProbe() {
	h := c.initHeader(wire.WriteOnly, c.psnOf(c.unacked-1))
	h.AckRequest, h.Remote, h.DMALen = true, hw.Remote{}, 0
	c.port.send(c.route, 0)
	c.probedAt = c.port.time()
}

// startUnconfirmedProbe handles an ICMP port unreachable that cannot be validated, such as
// one for a UD keep-alive. If the port is closed, a probe causes one that can.
func (r *peer) startUnconfirmedProbe() {
	if now := r.port.time(); r.probe == nil && now >= r.nextProbeAt {
		r.nextProbeAt = now + unconfirmedProbeHoldoff
		r.startProbe(nil)
	}
}

// confirmPortClosed handles a validated ICMP port unreachable. ICMP is rate-limited, so
// one report fails every QP that is connected to the peer at this time.
func (r *peer) confirmPortClosed(err DeliveryError) {
	if r.probe == nil || r.probe.cause == nil {
		r.stopProbe()
		r.startProbe(fmt.Errorf("the peer's process exited or closed its device: %w", err))
	}
}

func (r *peer) startProbe(cause error) {
	r.probe = r.port.startProbe(r.failableConns(), cause, r.stopProbe)
	r.port.probedPeers++
}

func (r *peer) stopProbe() {
	if r.probe != nil {
		r.port.hca.StopTimer(&r.probe.timer)
		r.probe = nil
		r.port.probedPeers--
	}
}

// cancelPeerProbe stops the probe of packet's source, whose port is evidently open.
func (p *Port) cancelPeerProbe(packet *Packet) {
	if peer := p.peerAt(packet.GRH.SGID, packet.SLID); peer != nil && peer.probe != nil && peer.probe.cancelable {
		peer.stopProbe()
	}
}

// startResetProbe handles a validated reset.
func (c *conn) startResetProbe() {
	if c.resetProbe == nil && c.isFailable() {
		cause := fmt.Errorf("the peer's port has no QP %#x: its process restarted or destroyed the QP", c.qp.Attr.DestQPN)
		c.resetProbe = c.port.startProbe([]*conn{c}, cause, c.stopResetProbe)
	}
}

func (c *conn) stopResetProbe() {
	if c.resetProbe != nil {
		c.port.hca.StopTimer(&c.resetProbe.timer)
		c.resetProbe = nil
	}
}
