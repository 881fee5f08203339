// Package config loads an engine's settings from a TOML file, such as
// "dpeng tune" writes. [Load] validates the file and returns an [engine.Config] for
// [engine.Open], and a [Send] that controls how a [Sender] posts work requests.
// Every key is optional:
//
//	device = "udp:eth0"  # fields of engine.Config
//	format = "mlx5"
//	direct = false
//	pollers = 1
//	spin = "200us"
//	batch = 64
//	post_list = 64       # fields of Send
//	signal_every = 16
//	inline = 64
package config

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/textfile"
)

// maxFileSize also bounds the decoding time, which is quadratic in the number of keys.
const maxFileSize = 64 << 10

// Settings is the content of a file. An omitted key leaves its field zero, which
// selects the default.
type Settings struct {
	Engine engine.Config
	Send   Send
}

// A File is a [Settings] with the file name and line numbers, for error messages.
type File struct {
	Settings
	name        string
	lineNumbers map[string]int // line number by key
}

// Load reads a file. Its error names the file, and the line of any key that is
// unknown or has a bad value.
func Load(name string) (File, error) {
	f, err := textfile.Parse(name, parseFile)
	f.name = name
	return f, err
}

// Read is like [Load], but reads from r.
func Read(r io.Reader) (Settings, error) {
	f, err := parseFile(r)
	return f.Settings, err
}

// CheckDevice opens and closes the device that the file names. If the name is invalid
// or this host has no such device, the error includes the file name and line number.
func (f *File) CheckDevice() error {
	if f.Engine.Device == "" {
		return nil
	}
	switch device, err := engine.OpenDevice(engine.Config{Device: f.Engine.Device}); {
	case err == nil:
		return device.Close()
	case errors.Is(err, hw.ErrNoDevice), errors.Is(err, hw.ErrInvalid):
		return fmt.Errorf("%s: line %d: %w", f.name, f.lineNumbers["device"], err)
	default: // The device is busy or access is denied, which does not make the file invalid.
		return nil
	}
}

func parseFile(r io.Reader) (File, error) {
	text, err := textfile.ReadAll(r, maxFileSize)
	if err != nil {
		return File{}, err
	}
	var values map[string]any
	if err := toml.Unmarshal(text, &values); err != nil {
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			return File{}, describeSyntaxError(text, syntax)
		}
		return File{}, err
	}

	// toml.Unmarshal does not report the line of a key, so parse text again for that.
	var parser unstable.Parser
	f := File{lineNumbers: map[string]int{}}
	for parser.Reset(text); parser.NextExpression(); {
		parts := parser.Expression().Key()
		parts.Next()
		name := string(parts.Node().Data)
		f.lineNumbers[name] = parser.Shape(parts.Node().Raw).Start.Line
		if err := f.setKey(name, values[name]); err != nil {
			return File{}, fmt.Errorf("line %d: %w", f.lineNumbers[name], err)
		}
	}
	return f, parser.Error()
}

// describeSyntaxError adds the number and content of the offending line of text to err.
func describeSyntaxError(text []byte, err *toml.DecodeError) error {
	lineNumber, column := err.Position()
	line := bytes.Split(text, []byte{'\n'})[lineNumber-1]
	// The decoder misreports a no-break space, which comes with text copied from a web
	// page, as the character of its first UTF-8 byte.
	if bytes.HasPrefix(line[min(column-1, len(line)):], []byte("\u00a0")) {
		return fmt.Errorf("line %d: column %d is a no-break space (U+00A0), expected an ASCII space, in %.60q", lineNumber, column, line)
	}
	return fmt.Errorf("line %d: %w, in %.60q", lineNumber, err, bytes.TrimSpace(line))
}

func (s *Settings) setKey(name string, value any) error {
	keys := s.keys()
	i := slices.IndexFunc(keys, func(k key) bool { return k.name == name })
	if i < 0 {
		var names []string
		for _, k := range keys {
			names = append(names, k.name)
		}
		return fmt.Errorf("unknown key %.40q, expected one of %s", name, strings.Join(names, ", "))
	}
	err := keys[i].field.set(value)
	if err == nil {
		err = s.Engine.Check()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// TOML returns the content of a file with the nonzero settings, each preceded by a comment.
func (s Settings) TOML() ([]byte, error) {
	var text []byte
	for _, k := range s.keys() {
		if value := k.field.get(); value != nil {
			line, err := toml.Marshal(map[string]any{k.name: value})
			if err != nil {
				return nil, err
			}
			text = fmt.Appendf(text, "\n# %s\n%s", k.comment, line)
		}
	}
	return text, nil
}

// MarshalJSON returns an object with the keys and values of [Settings.TOML].
func (s Settings) MarshalJSON() ([]byte, error) {
	values := map[string]any{}
	for _, k := range s.keys() {
		if value := k.field.get(); value != nil {
			values[k.name] = value
		}
	}
	return json.Marshal(values, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}
