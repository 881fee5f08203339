package mad

import "time"

// A Filter selects the requests that an agent receives.
type Filter struct {
	Class        Class
	ClassVersion uint8
	OUI          uint32   // required if Class.HasOUI()
	Methods      []Method // empty: only send requests and receive their responses
}

// Retry is the retransmission policy of a request.
type Retry struct {
	Timeout time.Duration // per attempt
	Retries int           // attempts after the first
}
