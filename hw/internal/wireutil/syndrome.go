package wireutil

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// syndromeValueMask selects the credit count, RNR timer code or NAK code of a syndrome.
const syndromeValueMask wire.Syndrome = 0x1f

// NewRNRNAK returns the RNR NAK that makes the requester retry after t.Delay().
func NewRNRNAK(t ibproto.RNRTimer) wire.Syndrome {
	return wire.RNRNAK | wire.Syndrome(t)&syndromeValueMask
}

// NewNAK returns the NAK that completes the requester's work request with status. A
// status that has no NAK code maps to a remote operation error.
func NewNAK(status hw.Status) wire.Syndrome {
	switch status {
	case hw.RemoteInvalidRequest:
		return wire.NAKInvalidRequest
	case hw.RemoteAccessError:
		return wire.NAKRemoteAccess
	default:
		return wire.NAKRemoteOperation
	}
}

// IsACK reports whether s is an ACK, with any credit count.
func IsACK(s wire.Syndrome) bool { return s&^syndromeValueMask == 0 }

// IsRNRNAK reports whether s is an RNR NAK.
func IsRNRNAK(s wire.Syndrome) bool { return s&^syndromeValueMask == wire.RNRNAK }

// RNRTimerOf returns the timer code of the RNR NAK s.
func RNRTimerOf(s wire.Syndrome) ibproto.RNRTimer { return ibproto.RNRTimer(s & syndromeValueMask) }

// StatusOf returns the completion status of a work request whose final response is s.
// For an RNR NAK or a sequence NAK, that is the status once the retries are exhausted.
func StatusOf(s wire.Syndrome) hw.Status {
	switch {
	case IsACK(s):
		return hw.Success
	case IsRNRNAK(s):
		return hw.RNRRetryExceeded
	case s == wire.NAKSequence:
		return hw.RetryExceeded
	case s == wire.NAKInvalidRequest, s == wire.NAKInvalidRDRequest:
		return hw.RemoteInvalidRequest
	case s == wire.NAKRemoteAccess:
		return hw.RemoteAccessError
	case s == wire.NAKRemoteOperation:
		return hw.RemoteOperationError
	default:
		return hw.BadResponse
	}
}
