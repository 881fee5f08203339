package engine

import (
	"errors"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
)

// routeEvent sends an asynchronous event to the actor of its QP or port, or to its SRQ's
// event receiver. An event that fails a connection's QP also terminates the connection.
func (e *Engine) routeEvent(event hw.Event) {
	var (
		receiver   *actor.PID
		message    any = event
		failedConn *Conn
	)
	e.mu.Lock()
	switch {
	case event.Kind.OfQP() && e.qps[hw.QPN(event.Num)] != nil:
		receiver = e.qps[hw.QPN(event.Num)].PID()
		if isQPFailure(event.Kind) {
			failedConn = e.conns[hw.QPN(event.Num)]
		}
	case event.Kind.OfPort():
		receiver = e.ports[event.Num-1].PID()
	case event.Kind == hw.EventSRQLimit && e.srqs[event.Num] != nil:
		s := e.srqs[event.Num]
		receiver, message = s.events, &SRQLimit{SRQ: s}
	}
	e.mu.Unlock()
	if failedConn != nil {
		defer failedConn.terminate(failedConn.explainFailure(errors.New(event.Kind.String())))
	}
	if receiver != nil {
		e.system.Root.Send(receiver, message)
	}
}

// isQPFailure reports whether kind means that a QP has entered the ERROR state.
func isQPFailure(kind hw.EventKind) bool {
	return kind == hw.EventQPFatal || kind == hw.EventQPRequestError || kind == hw.EventQPAccessError
}
