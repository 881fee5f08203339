package bench

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/hw"
)

// An endpoint is one process's resources for a run: its device, memory, QPs and worker.
type endpoint struct {
	driver          driver
	adapter         Adapter
	plan            *plan
	worker          *worker
	local, target   buffers // see plan.layouts
	qps             []queuePair
	address         address
	peer            address
	skipWarmUp      bool
	recordIntervals bool
}

// openEndpoint opens the device and creates the memory regions and the CQ, which do not
// depend on the control connection.
func openEndpoint(open opener, params Params, adapter Adapter) (_ *endpoint, err error) {
	defer func() { err = classifyDeviceError(err) }()
	if err := params.validate(); err != nil {
		return nil, err
	}
	d, err := open(params)
	if err != nil {
		return nil, err
	}
	e := &endpoint{driver: d, adapter: adapter, worker: newWorker()}
	if err := e.allocateResources(params); err != nil {
		return nil, errors.Join(err, d.close())
	}
	return e, nil
}

func (e *endpoint) allocateResources(params Params) error {
	d := e.driver
	port, err := d.portInfo()
	if err != nil {
		return err
	}
	p, err := newPlan(params, d.Info(), port.MTU)
	if err != nil {
		return err
	}
	e.plan = p

	e.local.layout, e.target.layout = p.layouts()
	if e.local.region, err = d.Alloc(e.local.size(), hw.LocalWrite); err != nil {
		return err
	}
	if e.target.region, err = d.Alloc(e.target.size(), hw.FullAccess); err != nil {
		return err
	}
	e.address = address{Device: d.Info().Name, Format: d.Info().Format, Target: e.target.region.Remote(), Global: e.adapter.GIDIndex != nil}
	return d.start(e.worker, p.totalQueueDepth())
}

// classifyDeviceError marks err as an [ErrInput] if the device does not exist or does
// not support the request.
func classifyDeviceError(err error) error {
	if errors.Is(err, hw.ErrNoDevice) || errors.Is(err, hw.ErrInvalid) || errors.Is(err, hw.ErrLimit) {
		return BadInput(err)
	}
	return err
}

// initLocalAddress selects the GID, creates the QPs unless the connection manager will,
// and completes e.address. host is the local address of the control connection.
func (e *endpoint) initLocalAddress(host netip.Addr) error {
	port, err := e.driver.portInfo()
	if err != nil {
		return err
	}
	gid, err := harness.ChooseGID(e.adapter.port(), port, e.adapter.GIDIndex, host)
	if err != nil {
		return err
	}
	if e.plan.CM {
		e.address.Endpoint = hw.Endpoint{Port: e.adapter.port(), LinkLayer: port.LinkLayer, GID: port.GIDs[gid]}
		return nil
	}
	for range e.plan.QPs {
		q, err := e.driver.newQP(e.plan.Type, e.plan.qpSize(), gid)
		if err != nil {
			return classifyDeviceError(err)
		}
		e.qps = append(e.qps, q)
		e.address.QPs = append(e.address.QPs, qpAddress{q.endpoint.QPN, q.endpoint.PSN})
	}
	e.address.Endpoint = e.qps[0].endpoint
	return nil
}

// setPeerAddress stores peer if its QP count and link layer match the local ones.
func (e *endpoint) setPeerAddress(peer address) error {
	if len(peer.QPs) != len(e.qps) {
		return fmt.Errorf("the peer has %d QPs, expected %d", len(peer.QPs), len(e.qps))
	}
	if local := e.address.Endpoint.LinkLayer; peer.Endpoint.LinkLayer != local {
		return harness.InputErrorf("the local link layer is %v and the peer's is %v: use the same kind of device on both", local, peer.Endpoint.LinkLayer)
	}
	e.peer = peer
	return nil
}

// connectQPs connects the QPs to the peer's.
func (e *endpoint) connectQPs() ([]qpState, error) {
	peer := e.peer
	states := make([]qpState, len(e.qps))
	for i, q := range e.qps {
		remote := peer.endpointOf(i)
		attr := harness.NewQPAttr(q.endpoint, remote, e.address.Global || peer.Global)
		attr.MTU = min(attr.MTU, e.plan.mtu)
		if err := q.connect(attr); err != nil {
			return nil, err
		}
		states[i] = qpState{qp: q.poster, index: i, remote: peer.Target}
		if e.plan.Type == hw.UD {
			ah, err := e.driver.NewAH(attr.Port, attr.Path)
			if err != nil {
				return nil, err
			}
			states[i].dest = &hw.Dest{AH: ah, QPN: remote.QPN, QKey: attr.QKey}
		}
	}
	return states, nil
}

// startWorker passes the connected QPs to the worker.
func (e *endpoint) startWorker(states []qpState, r role) {
	e.driver.execute(func() { e.worker.setUp(e.plan, r, e.local, e.target, states) })
}

// connectivityHint returns the advice for a run in which no message arrives.
func (e *endpoint) connectivityHint() string {
	return fmt.Sprintf("check that the devices %q and %.80q can reach each other", e.address.Device, e.peer.Device)
}
