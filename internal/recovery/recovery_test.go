package recovery_test

import (
	"log/slog"
	"testing"

	"github.com/dpeng/dpeng/internal/recovery"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestGuardedLoggerKeepsAttributesAndGroups(t *testing.T) {
	var logged assert.Log
	logger := recovery.GuardLogger(logged.Logger())
	assert.Equal(t, "guarding twice returns the same logger", recovery.GuardLogger(logger) == logger, true)
	logger.With("port", 1).WithGroup("peer").Warn("link down", "lid", 2)
	assert.Equal(t, "logged", logged.HasLine("link down", "port=1", "peer.lid=2"), true)
}

func TestGuardedLoggerRecoversPanicOfEveryHandlerMethod(t *testing.T) {
	type brokenHandler struct{ slog.Handler } // Every method dereferences nil.
	logger := recovery.GuardLogger(slog.New(brokenHandler{})).With("port", 1).WithGroup("peer")
	assert.Equal(t, "Enabled", logger.Enabled(t.Context(), slog.LevelError), false)
	assert.OK(t, logger.Handler().Handle(t.Context(), slog.Record{}))
}

func TestRunCallbackReturnsPanicValueAndCountsAsHandler(t *testing.T) {
	var logged assert.Log
	reason := recovery.RunCallback(logged.Logger(), "callback panicked", func() { panic(recovery.IsInHandler()) })
	assert.Equal(t, "IsInHandler inside and outside", []any{reason, recovery.IsInHandler()}, []any{true, false})
	assert.Equal(t, "logged with its stack", logged.HasLine("callback panicked", "recovery_test.go"), true)
}
