package ping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

const (
	// maxClients is the limit of concurrent clients. Further ones are rejected.
	maxClients = 256
	// idleTimeout is how long a server waits for a client's next ping.
	idleTimeout = 2 * time.Minute
)

// ServerOptions configures a server. The zero value selects the defaults.
type ServerOptions struct {
	// Count, if not zero, stops the server when a client disconnects and at least
	// Count pings have been served in total.
	Count int
	// Logger records the result of each client. By default nothing is logged.
	Logger *slog.Logger
}

// Serve serves pings until ctx is done, and then returns nil. A client's failure is
// only logged. Serve supports at most 256 concurrent clients, and disconnects one
// that is idle for two minutes. There is no authentication.
func Serve(ctx context.Context, e *engine.Engine, listener *engine.Listener, opts ServerOptions) error {
	logger := cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	var (
		clients                     sync.WaitGroup
		activeCount, totalPingCount atomic.Int64
	)
	defer clients.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	logger.Info("listening", "device", e.Info().Name, "address", listener.Addr())
	for {
		request, err := listener.Next(ctx)
		switch {
		case err != nil && ctx.Err() != nil:
			return nil
		case err != nil:
			return err
		case activeCount.Load() >= maxClients:
			logger.Warn("too many clients", "client", request.RemoteAddr, "error", request.Reject([]byte("too many clients")))
			continue
		}
		activeCount.Inc()
		clients.Go(func() {
			defer activeCount.Dec()
			pingCount, err := serveClient(ctx, newSession(e), request)
			if err != nil {
				logger.Warn("client failed", "client", request.RemoteAddr, "pings", pingCount, "error", err)
			} else {
				logger.Info("client done", "client", request.RemoteAddr, "pings", pingCount)
			}
			if totalPingCount.Add(int64(pingCount)) >= int64(opts.Count) && opts.Count > 0 {
				stop()
			}
		})
	}
}

// serveClient serves one client until it disconnects.
func serveClient(ctx context.Context, s *session, request *engine.Request) (pingCount int, err error) {
	if err = s.ensureBuffer(DefaultSize, hw.LocalWrite); err != nil {
		return 0, errors.Join(err, request.RejectNoResources(), s.close())
	}
	_, err = request.Accept(s.connConfig())
	for err == nil {
		if err = s.echo(ctx); err == nil {
			pingCount++
			err = s.send(ctx, bufferDescriptor{}) // After its last ping, a client may disconnect before it acknowledges this send.
		}
	}
	if errors.Is(err, hw.ErrDisconnected) || ctx.Err() != nil {
		err = nil
	}
	return pingCount, errors.Join(err, s.close())
}

// echo reads the client's source buffer, and writes the data to the client's sink buffer.
func (s *session) echo(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, idleTimeout, fmt.Errorf("no ping for %v", idleTimeout))
	defer cancel()
	source, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if err := checkSize(int(source.Size)); err != nil {
		return err
	}
	if err := s.ensureBuffer(int(source.Size), hw.LocalWrite); err != nil {
		return err
	}
	if err := s.postAndWait(ctx, hw.OpRead, s.data.SGE(0, int(source.Size)), source.remote()); err != nil {
		return err
	}
	if err := s.send(ctx, bufferDescriptor{}); err != nil {
		return err
	}
	sink, err := s.receive(ctx)
	if err != nil {
		return err
	}
	return s.postAndWait(ctx, hw.OpWrite, s.data.SGE(0, int(min(source.Size, sink.Size))), sink.remote())
}
