package recovery

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
)

// GuardLogger returns a logger that recovers the panics of logger's handler and reports
// them on stderr. Devices and actors log while they hold locks, which a panic would leave
// held. GuardLogger returns a logger that is already guarded unchanged.
func GuardLogger(logger *slog.Logger) *slog.Logger {
	if _, isGuarded := logger.Handler().(guardedHandler); isGuarded {
		return logger
	}
	return slog.New(guardedHandler{logger.Handler()})
}

type guardedHandler struct{ inner slog.Handler }

func (h guardedHandler) Enabled(ctx context.Context, level slog.Level) bool {
	defer recoverHandlerPanic("Enabled")
	return h.inner.Enabled(ctx, level)
}

func (h guardedHandler) Handle(ctx context.Context, record slog.Record) error {
	defer recoverHandlerPanic(record.Message)
	return h.inner.Handle(ctx, record)
}

func (h guardedHandler) WithAttrs(attributes []slog.Attr) slog.Handler {
	func() {
		defer recoverHandlerPanic("WithAttrs")
		h.inner = h.inner.WithAttrs(attributes)
	}()
	return h
}

func (h guardedHandler) WithGroup(name string) slog.Handler {
	func() {
		defer recoverHandlerPanic("WithGroup")
		h.inner = h.inner.WithGroup(name)
	}()
	return h
}

// recoverHandlerPanic bypasses slog.Default, which may be the logger that panicked.
func recoverHandlerPanic(operation string) {
	if reason := recover(); reason != nil {
		fmt.Fprintf(os.Stderr, "dpeng: the slog handler panicked on %q: %v\n%s", operation, reason, debug.Stack())
	}
}
