package transport

import "time"

// Bounds of the retransmission timeout (RTO).
const (
	// minRTO exceeds the common scheduling delay of a peer on a busy host.
	minRTO     = 4 * time.Millisecond
	initialRTO = 20 * time.Millisecond
	// maxBackoff limits exponential backoff, so that the end of an outage is detected quickly.
	maxBackoff = 64 * time.Millisecond
	maxRTO     = time.Second
)

// An rttEstimator estimates the round-trip time as in RFC 6298.
type rttEstimator struct {
	smoothed, variation time.Duration
	backoff             uint // timeouts since the last progress

	sampling bool
	packet   packetIndex // being timed; never a retransmitted one (Karn's algorithm)
	sentAt   time.Duration
}

func (r *rttEstimator) startSample(packet packetIndex, now time.Duration) {
	r.sampling, r.packet, r.sentAt = true, packet, now
}

// recordACK updates the estimate after every packet before end has been acknowledged.
func (r *rttEstimator) recordACK(end packetIndex, now time.Duration) {
	r.backoff = 0
	if !r.sampling || end <= r.packet {
		return
	}
	r.sampling = false
	sample := max(now-r.sentAt, 1)
	if r.smoothed == 0 {
		r.smoothed, r.variation = sample, sample/2
		return
	}
	r.variation += ((sample - r.smoothed).Abs() - r.variation) / 4
	r.smoothed += (sample - r.smoothed) / 8
}

// timeout returns the retransmission timeout, including backoff.
func (r *rttEstimator) timeout() time.Duration {
	rto := initialRTO
	if r.smoothed != 0 {
		rto = min(max(r.smoothed+4*r.variation, minRTO), maxRTO)
	}
	return max(rto, min(rto<<min(r.backoff, 8), maxBackoff))
}
