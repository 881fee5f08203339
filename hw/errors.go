package hw

import "errors"

// Errors that calls wrap with their cause. Test for them with [errors.Is].
// A request that fails after it was accepted reports a [Status] instead.
var (
	// ErrNoDevice means that no device has the given name.
	ErrNoDevice = errors.New("no such device")
	// ErrClosed means that the object, or one that it needs, was closed.
	ErrClosed = errors.New("closed")
	// ErrBusy means that other open objects still use the one being closed.
	ErrBusy = errors.New("still in use")
	// ErrQueueFull means that a work queue or its CQ has no free slot until more
	// completions have been polled.
	ErrQueueFull = errors.New("queue full")
	// ErrState means that the QP's state does not allow the call.
	ErrState = errors.New("wrong QP state")
	// ErrInvalid means that an argument is invalid on any device.
	ErrInvalid = errors.New("invalid argument")
	// ErrUnreachable means that a port's link is down or does not lead to the peer.
	ErrUnreachable = errors.New("unreachable")
	// ErrLimit means that a size or count exceeds what the device or queue supports, or the
	// available memory.
	ErrLimit = errors.New("limit exceeded")
)
