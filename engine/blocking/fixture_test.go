package blocking_test

import (
	"context"
	"runtime"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

const (
	window     = 4096
	regionSize = 2 << 20
)

// An endpoint is a connection with a small window, its engine, and a region.
type endpoint struct {
	*blocking.Conn
	engine *engine.Engine
	mr     hw.MR
}

// connect returns two connected endpoints, and a context with the test's timeout.
func connect(t *testing.T, client, server engine.Config) (ctx context.Context, a, b endpoint) {
	t.Helper()
	hwtest.CheckLeaks(t)
	ctx = assert.Context(t)
	a.engine, b.engine = enginetest.Open(t, client), enginetest.Open(t, server)
	l := assert.Must(blocking.Listen(b.engine, ":0"))(t)
	var accept errgroup.Group
	accept.Go(func() (err error) {
		b.Conn, err = l.Accept(ctx)
		return err
	})
	a.Conn = assert.Must(blocking.Config{Window: window}.Dial(ctx, a.engine, enginetest.FormatAddress(t, b.engine, l.Addr().Port())))(t)
	assert.OK(t, accept.Wait())
	a.mr, b.mr = assert.Must(a.engine.Alloc(regionSize, hw.FullAccess))(t), assert.Must(b.engine.Alloc(regionSize, hw.FullAccess))(t)
	return ctx, a, b
}

// forEachLink runs test on each link: with the defaults, on one processor, and with
// pollers that never spin, which exposes a lost wake-up.
func forEachLink(t *testing.T, test func(ctx context.Context, t *testing.T, a, b endpoint)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		run := func(name string, maxProcs int, cfg engine.Config) {
			t.Run(name, func(t *testing.T) {
				defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(maxProcs))
				clientConfig, serverConfig := cfg, cfg
				clientConfig.Device, serverConfig.Device = client, server
				ctx, a, b := connect(t, clientConfig, serverConfig)
				test(ctx, t, a, b)
			})
		}
		run("default", 0, engine.Config{})
		run("one processor", 1, engine.Config{})
		run("no spinning", 0, engine.Config{Spin: -1})
	})
}

// runConcurrently runs f on n goroutines.
func runConcurrently(n int, f func(i int) error) error {
	var g errgroup.Group
	for i := range n {
		g.Go(func() error { return f(i) })
	}
	return g.Wait()
}

// runAsync runs f on another goroutine.
func runAsync(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}
