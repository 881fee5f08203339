// Package enginetest builds engines, connections and subscribers for the tests
// of the engine and its actors.
package enginetest

import (
	"cmp"
	"context"
	"crypto/rand"
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// NewShmDeviceName returns the name of a device on a new shm fabric.
func NewShmDeviceName() string { return "shm:test-" + rand.Text()[:12] }

// Open opens an engine that closes with the test, by default on a new fabric.
func Open(tb testing.TB, cfg engine.Config) *engine.Engine {
	tb.Helper()
	cfg.Device = cmp.Or(cfg.Device, NewShmDeviceName())
	e := assert.Must(engine.Open(cfg))(tb)
	tb.Cleanup(func() { Close(tb, e) })
	return e
}

// Close closes e, and fails the test on an error or a timeout.
func Close(tb testing.TB, e *engine.Engine) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), assert.Timeout)
	defer cancel()
	assert.OK(tb, e.Close(ctx))
}
