// Package engine is the entry point for applications. An [Engine] opens a device, registers
// memory, creates queues that are actors, connects them by address, and runs the pollers.
//
// An application posts work requests to a [qp.QP], which passes them to the device on the
// caller's goroutine. A poller reads the completions from the QP's [cq.CQ] and sends them
// as a [cq.Batch] to each subscribed actor; one from [Engine.Spawn] runs on the poller's
// goroutine. Pollers also route the device's asynchronous events to the QP, SRQ or port
// concerned. Work requests, completions and errors are the types of package [hw].
package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/port"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine/internal/cm"
	"github.com/dpeng/dpeng/engine/internal/poller"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/madtransport"
)

// An Engine runs one device. It is safe for concurrent use.
type Engine struct {
	// Domain is the default protection domain.
	*Domain

	config  Config
	system  *actor.ActorSystem
	device  hw.Device
	pollers *poller.Pool
	ports   []*port.Port

	mads      madtransport.Device
	connector hw.Connector
	manager   *cm.Manager // the connector, unless the device has its own

	// mu guards isClosing, the registries and closedCQStats. It may be acquired while
	// owning an actor. No other lock is acquired while it is held.
	mu            sync.Mutex
	isClosing     bool
	qps           map[hw.QPN]*qp.QP
	cqs           map[*cqScheduler]*cq.CQ
	srqs          map[uint32]*srq
	actors        map[*spawnedActor]*actor.PID
	conns         map[hw.QPN]*Conn
	closers       map[io.Closer]io.Closer // listeners and agents, each its own key
	closedCQStats hw.WorkStats            // summed over the CQs that have closed

	pendingCreates sync.WaitGroup // calls admitted by beginCreate
	eventSenders   sync.WaitGroup // QP actors, and the goroutines that send Disconnected

	// The stages of Close. Each error is written before its channel is closed.
	drainContext  context.Context // ends with the context of any call of Close
	abortDrain    context.CancelCauseFunc
	disconnected  chan struct{}
	disconnectErr error
	released      chan struct{}
	releaseErr    error
}

// Open opens a device and starts its pollers.
func Open(cfg Config) (*Engine, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	device, err := OpenDevice(cfg)
	if err != nil {
		return nil, err
	}
	return newEngine(device, cfg)
}

// newEngine starts an engine that owns device. On error, device is closed.
func newEngine(device hw.Device, cfg Config) (*Engine, error) {
	e := &Engine{
		config:  cfg,
		system:  cfg.System,
		device:  device,
		qps:     map[hw.QPN]*qp.QP{},
		cqs:     map[*cqScheduler]*cq.CQ{},
		srqs:    map[uint32]*srq{},
		actors:  map[*spawnedActor]*actor.PID{},
		conns:   map[hw.QPN]*Conn{},
		closers: map[io.Closer]io.Closer{},

		disconnected: make(chan struct{}),
		released:     make(chan struct{}),
	}
	e.drainContext, e.abortDrain = context.WithCancelCause(context.Background())
	if e.system == nil {
		e.system = newActorSystem(cfg.Logger)
	}
	if err := e.startComponents(); err != nil {
		return nil, errors.Join(err, e.releaseResources())
	}
	return e, nil
}

func (e *Engine) startComponents() (err error) {
	if e.Domain, err = e.NewDomain(); err != nil {
		return err
	}
	for num := 1; num <= e.device.Info().Ports; num++ {
		handle, err := engineapi.SpawnPort(e.system, e.device, num)
		if err != nil {
			return err
		}
		e.ports = append(e.ports, handle.(*port.Port))
	}
	e.pollers, err = poller.Start(e.device, poller.Config{
		Workers: e.config.Pollers,
		Spin:    e.config.Spin,
		Event:   e.routeEvent,
		Logger:  e.config.Logger,
	})
	if err != nil {
		return err
	}
	return e.startManagement()
}

// Info describes the device.
func (e *Engine) Info() hw.DeviceInfo { return e.device.Info() }

// Port returns the actor of a port. Port numbers start at 1.
func (e *Engine) Port(num int) (*port.Port, error) {
	if num < 1 || num > len(e.ports) {
		return nil, fmt.Errorf("%w: port %d: %s has ports 1 to %d", hw.ErrInvalid, num, e.config.Device, len(e.ports))
	}
	return e.ports[num-1], nil
}
