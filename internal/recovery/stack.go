package recovery

import (
	"runtime"
	"strings"
)

// IsInHandler reports whether an actor's Receive or [RunCallback] is on the caller's stack.
// It walks the stack, so that delivering a message need not record anything.
func IsInHandler() bool {
	const (
		invokePrefix   = "github.com/asynkron/protoactor-go/actor.(*actorContext).Invoke"
		callbackSuffix = "/internal/recovery.RunCallback"
	)
	callers := make([]uintptr, 64)
	for runtime.Callers(0, callers) == len(callers) {
		callers = make([]uintptr, 2*len(callers))
	}
	for frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers)]); ; {
		frame, hasMore := frames.Next()
		if found := strings.HasPrefix(frame.Function, invokePrefix) || strings.HasSuffix(frame.Function, callbackSuffix); found || !hasMore {
			return found
		}
	}
}
