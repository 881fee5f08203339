package config

import (
	"fmt"
	"strings"
	"time"
)

// A key binds a TOML key to a field of Settings.
type key struct {
	name, comment string
	field         field
}

// A field converts between a field of Settings and a decoded TOML value. get returns
// nil if the field is zero.
type field interface {
	set(value any) error
	get() any
}

const maxCount = 1 << 16

// newValueError reports a decoded TOML value that is not the expected one.
func newValueError(value any, expected string) error {
	var actual string
	switch v := value.(type) {
	case string:
		actual = fmt.Sprintf("%.40q", v)
	case float64:
		actual = fmt.Sprintf("the float %v", v)
	case []any:
		actual = "an array"
	case map[string]any:
		actual = "a table"
	default:
		actual = fmt.Sprint(v)
	}
	return fmt.Errorf("value is %s, expected %s", actual, expected)
}

func (s *Settings) keys() []key {
	e := &s.Engine
	return []key{
		{"device", "The HCA.", scalarField[string]{&e.Device, "a name in quotes"}},
		{"format", "The layout of the software HCA's rings.", scalarField[string]{&e.Format, "a name in quotes"}},
		{"direct", "Whether dpeng writes an adapter's rings itself.", scalarField[bool]{&e.Direct, "true or false"}},
		{"pollers", "The number of poller goroutines.", countField{&e.Pollers, false}},
		{"spin", "How long an idle poller busy-polls before it sleeps.", durationField{&e.Spin}},
		{"batch", "The maximum number of completions in one actor message.", countField{&e.Batch, false}},
		{"post_list", "The maximum number of work requests in one post.", countField{&s.Send.List, false}},
		{"signal_every", "The maximum number of work requests per completion.", countField{&s.Send.SignalEvery, false}},
		{"inline", "The largest message to post inline, in bytes.", countField{&s.Send.Inline, true}},
	}
}

// A scalarField is a field whose Go type is also that of the decoded TOML value.
type scalarField[T comparable] struct {
	target   *T
	expected string
}

func (f scalarField[T]) set(value any) error {
	v, ok := value.(T)
	if !ok {
		return newValueError(value, f.expected)
	}
	*f.target = v
	return nil
}

func (f scalarField[T]) get() any {
	if *f.target == *new(T) {
		return nil
	}
	return *f.target
}

// A countField is an integer field. If allowsZero is set, 0 in the file is stored as
// -1, because a zero field selects the default.
type countField struct {
	target     *int
	allowsZero bool
}

func (f countField) set(value any) error {
	minimum := int64(1)
	if f.allowsZero {
		minimum = 0
	}
	n, ok := value.(int64)
	switch {
	case !ok || n < minimum:
		return newValueError(value, fmt.Sprintf("an integer of at least %d, without quotes", minimum))
	case n > maxCount:
		return newValueError(value, fmt.Sprint("at most ", maxCount))
	}
	if *f.target = int(n); n == 0 {
		*f.target = -1
	}
	return nil
}

func (f countField) get() any {
	if *f.target == 0 {
		return nil
	}
	return max(*f.target, 0)
}

// A durationField is a duration field. As in a countField, 0 in the file is stored as -1.
type durationField struct{ target *time.Duration }

func (f durationField) set(value any) error {
	text, _ := value.(string)
	if value == int64(0) {
		text = "0"
	}
	d, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || d < 0 {
		return newValueError(value, `a duration with its unit, in quotes, such as "200us", or 0`)
	}
	if *f.target = d; d == 0 {
		*f.target = -1
	}
	return nil
}

func (f durationField) get() any {
	if *f.target == 0 {
		return nil
	}
	return strings.Replace(max(*f.target, 0).String(), "µ", "u", 1)
}
