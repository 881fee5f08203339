// Package recovery recovers and logs the panics of application code that the library
// calls: handlers, callbacks and slog handlers.
package recovery

import (
	"context"
	"log/slog"
	"runtime/debug"
)

// SelectLogger returns logger, or slog.Default if logger discards errors: a panic is
// reported even by an engine that was given no logger. The result is guarded as by [GuardLogger].
func SelectLogger(logger *slog.Logger) *slog.Logger {
	if logger = GuardLogger(logger); logger.Enabled(context.Background(), slog.LevelError) {
		return logger
	}
	return GuardLogger(slog.Default())
}

// LogPanic logs the panic value reason with the current stack. Call it from the
// deferred function that recovered reason.
func LogPanic(logger *slog.Logger, message string, reason any, attributes ...any) {
	SelectLogger(logger).Error(message, append(attributes, "reason", reason, "stack", string(debug.Stack()))...)
}

// RunCallback calls callback. If callback panics, RunCallback logs message and returns the
// panic value. [IsInHandler] returns true inside callback.
func RunCallback(logger *slog.Logger, message string, callback func()) (reason any) {
	defer func() {
		if reason = recover(); reason != nil {
			LogPanic(logger, message, reason)
		}
	}()
	callback()
	return nil
}
