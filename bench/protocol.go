package bench

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness/control"
	"github.com/dpeng/dpeng/hw"
)

// protocol is the control channel between client and server. Increment Version with
// any incompatible change to message.
var protocol = &control.Protocol[message]{
	Command: "dpeng bench", VersionKey: "dpeng_bench", Version: 2,
	MaxMessageSize: 2 << 20, HelloTimeout: 5 * time.Second, IdleTimeout: 8 * time.Second,
	Sentinels: []error{ErrInput, ErrMismatch},
}

// replyTimeout limits the wait for every message except done, which takes as long as the phase.
const replyTimeout = 20 * time.Second

type controlConn = control.Conn[message]

// A message is one step of this sequence:
//
//	client           server
//	hello       ->
//	            <-   welcome
//	start       ->               for each phase
//	            <-   ready
//	stop        ->               if interrupted
//	done        ->
//	            <-   done
//	bye         ->
//
// Either side may instead close the channel with an error.
type message struct {
	Kind kind `json:"kind"`

	Params  Params      `json:"params,omitzero"`  // hello
	Address address     `json:"address,omitzero"` // hello, welcome
	Phase   phase       `json:"phase,omitzero"`   // start
	Report  phaseReport `json:"report,omitzero"`  // done
}

type kind string

const (
	kindHello   kind = "hello"
	kindWelcome kind = "welcome"
	kindStart   kind = "start"
	kindReady   kind = "ready"
	kindStop    kind = "stop"
	kindDone    kind = "done"
	kindBye     kind = "bye"
)

// An address is what the peer needs to connect to an endpoint and access its memory.
type address struct {
	Device   string
	Format   string      // the device's ring format
	Endpoint hw.Endpoint // of the first QP
	QPs      []qpAddress
	Target   hw.Remote
	Service  netip.AddrPort // where a server's connection manager listens
	Global   bool           // the endpoint requires global route headers
}

type qpAddress struct {
	QPN hw.QPN
	PSN hw.PSN
}

func (a address) endpointOf(qpIndex int) hw.Endpoint {
	e := a.Endpoint
	e.QPN, e.PSN = a.QPs[qpIndex].QPN, a.QPs[qpIndex].PSN
	return e
}

func (m *message) checkKind(expected kind) error {
	if m.Kind != expected {
		return fmt.Errorf("the peer sent message %.20q, expected %q", m.Kind, expected)
	}
	return nil
}

// receiveReply returns the next message, which must be of the expected kind.
func receiveReply(ctx context.Context, c *controlConn, expected kind) (message, error) {
	m, err := c.Receive(ctx, replyTimeout)
	if err != nil {
		return m, err
	}
	return m, m.checkKind(expected)
}
