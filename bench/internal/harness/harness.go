// Package harness and its subpackages hold what every multi-process test command
// needs:
//
//   - child starts the peer process when a test runs on one host.
//   - hostlist parses a list of hosts and finds the local host in it.
//   - control is the TCP channel on which the processes exchange QP addresses,
//     commands and results.
//   - resultfile reads the JSON files that the commands write.
//
// A command finds its peers with child or hostlist, opens a control channel to
// each, and connects its QPs with [NewQPAttr]. Test data moves only over the QPs.
// This package has the device settings, error classification and JSON options
// that the commands share.
package harness

import (
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// JSONOptions apply to control messages, child settings and result files. A
// duration is a number of nanoseconds. Invalid UTF-8, which a path or an error text
// may contain, is replaced with U+FFFD. The last of duplicate keys is used.
var JSONOptions = json.JoinOptions(jsonv1.FormatDurationAsNano(true), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// ErrInput matches errors that are caused by the user's input.
var ErrInput = errors.New("bad input")

type inputError struct{ error }

func (e inputError) Unwrap() []error { return []error{e.error, ErrInput} }

// WrapInputError returns an error with the text of err that matches both err and [ErrInput].
func WrapInputError(err error) error { return inputError{err} }

// InputErrorf is [fmt.Errorf] for an error that matches [ErrInput].
func InputErrorf(format string, args ...any) error { return inputError{fmt.Errorf(format, args...)} }

// SanitizeText replaces each unprintable character with a space, so that text from a
// peer or a file prints as one line without terminal escape sequences.
func SanitizeText(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}
