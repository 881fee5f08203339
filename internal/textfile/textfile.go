// Package textfile reads user-supplied text files, such as settings and results.
package textfile

import (
	"fmt"
	"io"
	"os"

	"github.com/docker/go-units"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r's text as UTF-8, decoded according to its byte order mark, if any.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// ReadAll is [io.ReadAll] for text of at most limit bytes.
func ReadAll(r io.Reader, limit int) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(NewReader(r), int64(limit)+1))
	if len(text) > limit {
		return nil, fmt.Errorf("larger than the limit of %s", units.BytesSize(float64(limit)))
	}
	return text, err
}

// Parse opens the file name and calls parse on it. It prefixes parse's error with name.
func Parse[T any](name string, parse func(io.Reader) (T, error)) (v T, err error) {
	file, err := os.Open(name)
	if err != nil {
		return v, err
	}
	defer func() { _ = file.Close() }() // It was only read.
	if v, err = parse(file); err != nil {
		return v, fmt.Errorf("%s: %w", name, err)
	}
	return v, nil
}
