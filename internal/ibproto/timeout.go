package ibproto

import "time"

// MaxTimeout is the longest duration that a timeout code can express.
const MaxTimeout = timeoutUnit << 31

const timeoutUnit = 4096 * time.Nanosecond

// DecodeTimeout returns the duration of a 5-bit timeout code: 4.096 µs × 2^code.
// It returns 0 for code 0, which as a QP's ACK timeout means infinite.
func DecodeTimeout(code uint8) time.Duration {
	if code %= 32; code == 0 {
		return 0
	}
	return timeoutUnit << code
}

// EncodeTimeout returns the code of the shortest timeout that is at least d.
func EncodeTimeout(d time.Duration) (code uint8) {
	for code < 31 && DecodeTimeout(code) < d {
		code++
	}
	return code
}
