// Package resultfile reads the JSON documents that dpeng's commands write. It bounds
// the size of a file, checks its format version and required keys, and reports syntax
// and type errors with their line numbers.
package resultfile

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/internal/textfile"
)

// The limits allow about 6,000 bench results, or a soak with the maximum number of peers.
const (
	maxSize = 64 << 20
	// maxValues bounds memory, because "{}" in a list decodes to a whole result.
	maxValues = 200_000
)

// A Document is a syntactically valid JSON object of any command.
type Document struct {
	text    []byte
	members map[string]valuePrefix
}

// A valuePrefix is the first 20 bytes of a JSON value: enough for an integer, without
// copying a long list.
type valuePrefix []byte

func (p *valuePrefix) UnmarshalJSON(value []byte) error {
	*p = bytes.Clone(value[:min(len(value), 20)])
	return nil
}

// Read reads one JSON object.
func Read(r io.Reader) (*Document, error) {
	text, err := textfile.ReadAll(r, maxSize)
	if err != nil {
		return nil, err
	}
	switch start := bytes.TrimSpace(text); {
	case len(start) == 0:
		return nil, errors.New("the file is empty")
	case start[0] != '{':
		return nil, fmt.Errorf("not a JSON result, as --json prints it: it starts with %.30q", start)
	case bytes.Count(start, []byte{','}) >= maxValues:
		return nil, fmt.Errorf("it has more than the limit of %d values", maxValues)
	}
	d := &Document{text: text}
	return d, d.unmarshal(&d.members)
}

// Has reports whether the object has key.
func (d *Document) Has(key string) bool { return d.members[key] != nil }

// Reader returns a reader of the document's text.
func (d *Document) Reader() io.Reader { return bytes.NewReader(d.text) }

// Decode reads a result of the named command. The document's "format" must equal
// format, and it must have every one of requiredKeys.
func Decode[T any](r io.Reader, command string, format int, requiredKeys ...string) (*T, error) {
	d, err := Read(r)
	if err != nil {
		return nil, err
	}
	var version int
	if json.Unmarshal(d.members["format"], &version) != nil {
		return nil, errors.New(`not a result of dpeng: it has no "format" number`)
	}
	if version != format {
		return nil, fmt.Errorf("its format is version %d, expected version %d", version, format)
	}
	result := new(T)
	if err := d.unmarshal(result); err != nil {
		return nil, err
	}
	for _, key := range requiredKeys {
		if !d.Has(key) {
			return nil, fmt.Errorf("not a result of %q: it has no %q", command, key)
		}
	}
	return result, nil
}

func (d *Document) unmarshal(v any) error {
	err := json.Unmarshal(d.text, v, harness.JSONOptions)
	// The errors' own texts include a JSON pointer, whose length is unbounded.
	if e, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("line %d: damaged JSON: %w", d.lineNumber(e.ByteOffset), e.Err)
	}
	if e, ok := errors.AsType[*json.SemanticError](err); ok {
		return fmt.Errorf("line %d: %.60q cannot be this %v, expected a value of type %.40s", d.lineNumber(e.ByteOffset), strings.TrimPrefix(string(e.JSONPointer), "/"), kindName(e.JSONKind), fmt.Sprint(e.GoType))
	}
	return err
}

func kindName(kind jsontext.Kind) string {
	switch kind {
	case '{':
		return "object"
	case '[':
		return "array"
	case 't', 'f':
		return "boolean"
	}
	return kind.String()
}

func (d *Document) lineNumber(offset int64) int {
	return 1 + bytes.Count(d.text[:min(offset, int64(len(d.text)))], []byte{'\n'})
}
