package engine

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

var errClosed = fmt.Errorf("engine: %w", hw.ErrClosed)

// beginCreate admits a call that adds an object to a registry, unless the engine is
// closing. The caller calls e.pendingCreates.Done after adding it.
func (e *Engine) beginCreate() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.isClosing {
		return errClosed
	}
	e.pendingCreates.Add(1)
	return nil
}

func snapshotRegistry[K comparable, V any](e *Engine, registry map[K]V) []V {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(registry))
}

func addToRegistry[K comparable, V any](e *Engine, registry map[K]V, key K, value V) {
	e.mu.Lock()
	defer e.mu.Unlock()
	registry[key] = value
}

func removeFromRegistry[K comparable, V any](e *Engine, registry map[K]V, key K) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(registry, key)
}

// removeIfCurrent deletes key only if it still maps to value. The device may reuse an
// object's number as soon as the object is destroyed.
func removeIfCurrent[K, V comparable](e *Engine, registry map[K]V, key K, value V) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if registry[key] == value {
		delete(registry, key)
	}
}
