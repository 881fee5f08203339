package hw

import "time"

// State is the state of a QP.
type State uint8

// The QP states.
const (
	StateReset State = iota
	StateInit        // receives may be posted
	StateRTR         // ready to receive
	StateRTS         // ready to send
	StateSQD         // send queue drained: no new request starts
	StateSQE         // a UC or UD send failed: sends are flushed, receives continue
	StateError       // everything flushes
)

func (s State) String() string {
	return enumName(s, "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR")
}

// RNRForever as [QPAttr].RNRRetries retries indefinitely.
const RNRForever = 7

// QPAttr holds the attributes of a QP. Each group is read by one transition, and other
// transitions read nothing. Zero values are not replaced by defaults: start from
// [NewQPAttr].
type QPAttr struct {
	// Read by the transition to INIT.
	Port      int
	PKeyIndex uint16
	Access    Access // what peers may do through the QP; RC and UC
	QKey      uint32 // UD

	// Read by the transition to RTR, for RC and UC.
	Path               Path
	MTU                MTU
	DestQPN            QPN
	RecvPSN            PSN
	ResponderResources int           // the peer's reads and atomics in flight; RC
	RNRDelay           time.Duration // the peer's retry delay after an RNR NAK, rounded up to a standard value; RC

	// Read from RTR to RTS. All but SendPSN are for RC.
	SendPSN        PSN
	InitiatorDepth int           // our reads and atomics in flight
	Timeout        time.Duration // the acknowledgement timeout; 0 disables it
	Retries        int           // 0 to 7 further timeouts before RetryExceeded
	RNRRetries     int           // 0 to 6, or RNRForever
}
