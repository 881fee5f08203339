package hw

import "time"

// WorkStats count the requests of the QPs, open or closed, that use one CQ.
type WorkStats struct {
	// Posted counts the requests that send queues accepted, of any operation, and
	// PostedBytes their total length.
	Posted, PostedBytes uint64
	// Received counts the receives that succeeded, and ReceivedBytes their total length.
	// The responder does not count writes without immediate, reads or atomics.
	Received, ReceivedBytes uint64
	// Failed counts the completions with each [Status] but Success.
	Failed [GeneralError + 1]uint64

	// The requests that are in the queues now. Those in an SRQ are not counted.
	Sending, Receiving int

	// Latency has the times from a post to the poll of its last request's
	// completion, for one post in 64.
	Latency Latencies
}

// Add adds other to s.
func (s *WorkStats) Add(other *WorkStats) {
	s.Posted += other.Posted
	s.PostedBytes += other.PostedBytes
	s.Received += other.Received
	s.ReceivedBytes += other.ReceivedBytes
	s.Sending += other.Sending
	s.Receiving += other.Receiving
	for status, n := range other.Failed {
		s.Failed[status] += n
	}
	s.Latency.Seconds += other.Latency.Seconds
	for i, n := range other.Latency.Counts {
		s.Latency.Counts[i] += n
	}
}

// Latencies is a histogram whose buckets double, from 256 ns to 8.6 s.
type Latencies struct {
	// Counts[i] is the number of samples above Bound(i-1) and up to Bound(i). The last
	// bucket has no upper bound.
	Counts  [27]uint64
	Seconds float64 // their sum
}

const firstBound = 8 // as a power of two

// Bound returns the inclusive upper bound of bucket i, which is not the last.
func (*Latencies) Bound(i int) time.Duration { return 1 << (firstBound + i) }

// Name returns the status as one word, such as "retry_exceeded".
func (s Status) Name() string {
	return enumName(s, "success", "local_length_error", "local_qp_operation_error", "local_protection_error", "flushed",
		"window_bind_error", "bad_response", "local_access_error", "remote_invalid_request", "remote_access_error",
		"remote_operation_error", "retry_exceeded", "rnr_retry_exceeded", "remote_abort", "general_error")
}
