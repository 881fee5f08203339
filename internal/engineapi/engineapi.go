// Package engineapi holds the functions of the importable packages that only engine/ and
// its subpackages call, which keeps them out of the public API.
//
// Each variable is set once, by an init function of the package that its comment names.
// Those packages import this one, so their types appear here as [Handle] or any, and the
// comment gives the dynamic type.
package engineapi

import (
	"io"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/madtransport"
)

// A Handle is a *cq.CQ, *qp.QP or *port.Port.
type Handle interface{ PID() *actor.PID }

// Set by package cq. Each Handle is a *cq.CQ.
var (
	// SpawnCQ starts the actor that owns queue. A batch holds at most batchSize completions.
	SpawnCQ func(system *actor.ActorSystem, queue hw.CQ, scheduler Scheduler, batchSize int) Handle
	// ControlCQ returns the engine's interface to cq. It does not allocate.
	ControlCQ func(cq Handle) CQControl
)

// Set by package qp. Each Handle is a *qp.QP.
var (
	// SpawnQP starts the actor that owns queue, and moves a datagram QP to RTS and any
	// other to INIT. Asynchronous events go to events, unless it is nil. On error, queue is closed.
	SpawnQP func(system *actor.ActorSystem, queue hw.QP, endpoint hw.Endpoint, events *actor.PID, hooks QPHooks) (Handle, error)
)

// QPHooks notify the engine of the stages of a QP's close. None may be nil.
type QPHooks struct {
	Closing func() // before the QP is flushed
	Closed  func() // after the device's QP is destroyed
	Stopped func() // when the actor stops
}

// SpawnPort starts the actor for port num of device, and returns its *port.Port.
// Set by package port.
var SpawnPort func(system *actor.ActorSystem, device hw.Device, num int) (Handle, error)

// OpenAgent registers an *agent.Agent, whose first Close passes it to onClosed.
// Set by package agent.
var OpenAgent func(device madtransport.Device, port int, filter mad.Filter, onClosed func(io.Closer)) (io.Closer, error)
