package hw

// An Event is something that a device reports outside its completion queues.
type Event struct {
	Kind EventKind
	// Num is the number of the CQ, QP, SRQ or port, according to Kind. That object may have
	// been closed since.
	Num uint32
}

// EventKind is the type of an [Event].
type EventKind uint8

// The kinds of event.
const (
	EventNone     EventKind = iota // nothing happened
	EventProgress                  // nothing to report, but the device is not idle

	EventCompletion // a completion was added to an armed CQ

	EventQPFatal        // the QP failed with no request outstanding, as when its peer exited
	EventQPRequestError // the QP failed on a peer's invalid request
	EventQPAccessError  // the QP failed on a peer's invalid key, bounds or access
	EventQPEstablished  // the first message arrived in StateRTR
	EventQPDrained      // in StateSQD, every started request has completed
	EventQPLastWQE      // a failed QP will consume no more receives from its SRQ

	EventSRQLimit // fewer receives are left than the armed limit

	EventPortActive
	EventPortDown
	EventPortChanged // its LID, MTU or tables
)

func (k EventKind) String() string {
	return enumName(k, "none", "progress", "completion", "QP fatal", "QP request error",
		"QP access error", "QP established", "QP drained", "QP last WQE", "SRQ limit",
		"port active", "port down", "port changed")
}

// OfQP reports whether [Event].Num is a QP number for kind k.
func (k EventKind) OfQP() bool { return k >= EventQPFatal && k <= EventQPLastWQE }

// OfPort reports whether [Event].Num is a port number for kind k.
func (k EventKind) OfPort() bool { return k >= EventPortActive && k <= EventPortChanged }
