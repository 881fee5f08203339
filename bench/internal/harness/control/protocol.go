package control

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
)

// A Protocol describes a control channel with messages of type M.
type Protocol[M any] struct {
	// Command names the program that the peer must run, for error messages.
	Command string
	// VersionKey is the first JSON key of every line, and Version is its value. The
	// key must never change, so that any two versions can report their mismatch.
	VersionKey string
	Version    int
	// MaxMessageSize limits a received line, in bytes.
	MaxMessageSize int
	// HelloTimeout limits how long [Protocol.Accept] waits for the first message.
	HelloTimeout time.Duration
	// IdleTimeout, unless 0, makes each side send an empty line every second, and fail
	// after this long without receiving a line. That detects a stopped process or a lost
	// host in a run of any length.
	IdleTimeout time.Duration
	// Sentinels are the errors that still match with [errors.Is] after
	// [Conn.CloseWithError] has sent them to the peer.
	Sentinels []error
}

// An envelope is a line without its version.
type envelope[M any] struct {
	Message *M           `json:"message,omitzero"`
	Error   *RemoteError `json:"error,omitzero"`
}

// A RemoteError is the error with which the peer closed the connection.
type RemoteError struct {
	Text string `json:"text"`
	// Matches holds the texts of the [Protocol].Sentinels that the error matched.
	Matches []string `json:"matches,omitempty"`
}

// Error returns one line of bounded length that is safe to print.
func (e *RemoteError) Error() string {
	return fmt.Sprintf("the peer failed: %.500s", harness.SanitizeText(e.Text))
}

// Is reports whether the peer's error matched the sentinel target.
func (e *RemoteError) Is(target error) bool { return slices.Contains(e.Matches, target.Error()) }

// Violationf returns an error for a peer that does not follow the protocol.
func (p *Protocol[M]) Violationf(format string, args ...any) error {
	return fmt.Errorf("the peer is not %s: %s", p.Command, fmt.Sprintf(format, args...))
}

// Encode returns the line for m, including its newline.
func (p *Protocol[M]) Encode(m M) []byte { return p.encodeLine(envelope[M]{Message: &m}) }

func (p *Protocol[M]) encodeError(err error) []byte {
	remote := &RemoteError{Text: err.Error()}
	for _, sentinel := range p.Sentinels {
		if errors.Is(err, sentinel) {
			remote.Matches = append(remote.Matches, sentinel.Error())
		}
	}
	return p.encodeLine(envelope[M]{Error: remote})
}

func (p *Protocol[M]) encodeLine(e envelope[M]) []byte {
	object, err := json.Marshal(e, harness.JSONOptions)
	if err != nil {
		panic(err) // M has a field without a JSON form: a programming error.
	}
	return fmt.Appendf(nil, "{%q:%d,%s\n", p.VersionKey, p.Version, object[len("{"):])
}

// Decode parses one line. Every error that it returns is safe to print.
func (p *Protocol[M]) Decode(line []byte) (m M, err error) {
	switch version, ok := p.readVersion(line); {
	case !ok:
		return m, p.Violationf("it sent %.30q, expected a JSON object that starts with %q", line, p.VersionKey)
	case version != p.Version:
		return m, fmt.Errorf("the peer uses protocol version %d, expected %d: run the same dpeng version on every host", version, p.Version)
	}
	var e envelope[M]
	switch err := json.Unmarshal(line, &e, harness.JSONOptions); {
	case err != nil:
		return m, fmt.Errorf("malformed message from the peer: %.200q", err.Error())
	case e.Error != nil:
		return m, e.Error
	case e.Message == nil:
		return m, errors.New(`malformed message from the peer: expected a "message" or "error" key`)
	}
	return *e.Message, nil
}

// readVersion decodes only the first member of line, because another version may give
// the rest any structure.
func (p *Protocol[M]) readVersion(line []byte) (version int, ok bool) {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(line))
	if start, err := decoder.ReadToken(); err != nil || start.Kind() != '{' {
		return 0, false
	}
	if key, err := decoder.ReadToken(); err != nil || key.String() != p.VersionKey {
		return 0, false
	}
	value, err := decoder.ReadValue()
	if err == nil {
		version, err = strconv.Atoi(string(value))
	}
	return version, err == nil
}
