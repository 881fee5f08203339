package bench

import "time"

// A role is what one process does in a test.
type role uint8

const (
	passive  role = iota // only receives, or is the target of one-sided requests
	streamer             // keeps its send queues full
	pinger               // posts one request, and the next after the response
	echoer               // replies to each message
)

// isInitiator reports whether the role posts requests that are not replies.
func (r role) isInitiator() bool { return r == streamer || r == pinger }

func (p *plan) role(client bool) role {
	switch {
	case client && p.Test.IsLatency():
		return pinger
	case client || p.Bidirectional:
		return streamer
	case p.Test.isEchoed():
		return echoer
	default:
		return passive
	}
}

// A phase is one warm-up or measurement. It finishes at the first limit that it reaches.
type phase struct {
	Number     uint8
	Size       int
	Iterations int64         // on each QP; 0 is no limit
	Duration   time.Duration // 0 is no limit
	Rate       int64         // requests per second; 0 is a closed loop
}
