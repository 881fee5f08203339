package soak

import (
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness/control"
	"github.com/dpeng/dpeng/hw"
)

// protocol is the control channel of one connection slot, which all its generations use.
// It has no heartbeats, because Config.Stall bounds every wait. The sides alternate, so
// Send blocks only if the peer is faulty. Increment Version with any incompatible
// change to message.
var protocol = &control.Protocol[message]{
	Command: "dpeng soak", VersionKey: "Soak", Version: 2,
	MaxMessageSize: 16 << 10, HelloTimeout: 10 * time.Second,
}

type controlConn = control.Conn[message]

// A message has exactly one field set. Initiator and target exchange Hello once, and
// then Open and Close for each generation. The target may reply to Open with Close.
type message struct {
	Hello *hello       `json:",omitzero"`
	Open  *openMessage `json:",omitzero"`
	Close *closeReport `json:",omitzero"`
}

type hello struct {
	Host      int    // the sender's index in Config.Peers
	Settings  string // a summary of what must be equal on every host
	Caps      hw.Caps
	LinkLayer hw.LinkLayer
}

type openMessage struct {
	ID      connectionID
	Address address
}

// An address is what the peer needs to connect to one side of a connection and access its memory.
type address struct {
	RC, Aux            hw.Endpoint
	Memory, AuxBuffers hw.Remote
	InvalidateKey      hw.Key
}

// A closeReport is one side's outcome of a connection.
type closeReport struct {
	Failure *Failure
	// Disconnect is an unrequested QP error. It is a failure unless either side sets
	// DisconnectExpected, having closed the connection early or seen its port flap.
	Disconnect         *Failure
	DisconnectExpected bool
	// ShuttingDown means that the sender has stopped the link. LinkFailure is the cause,
	// if that is a failure on any connection between the two hosts.
	ShuttingDown bool
	LinkFailure  *Failure
	// Received counts the distinct datagrams that arrived. All their sequence numbers are
	// below SequenceLimit.
	Received, SequenceLimit uint64
}
