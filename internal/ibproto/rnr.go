package ibproto

import "time"

// An RNRTimer is the 5-bit code for the retry delay in an RNR NAK.
type RNRTimer uint8

// MaxRNRDelay is the longest RNR delay. Its code is 0.
const MaxRNRDelay = 655360 * time.Microsecond

// Delay returns the delay that t encodes. From code 2 on, it doubles every two codes.
func (t RNRTimer) Delay() time.Duration {
	const step = 10 * time.Microsecond
	switch t %= 32; t {
	case 0:
		return MaxRNRDelay
	case 1:
		return step
	default:
		return step * time.Duration(2+t%2) << (t/2 - 1)
	}
}

// EncodeRNRTimer returns the code of the shortest delay that is at least d.
func EncodeRNRTimer(d time.Duration) RNRTimer {
	for t := RNRTimer(1); t < 32; t++ {
		if t.Delay() >= d {
			return t
		}
	}
	return 0
}
