package bench

import (
	"errors"

	"github.com/dpeng/dpeng/bench/internal/harness"
)

var (
	// ErrInput means that a run could not start because its parameters are invalid, or
	// exceed what a device or the server supports.
	ErrInput = harness.ErrInput
	// ErrMismatch means that a run with [Params].Verify received incorrect data.
	ErrMismatch = errors.New("verification failed")
)

// BadInput returns an error with the text of err that matches both err and [ErrInput].
func BadInput(err error) error { return harness.WrapInputError(err) }
