package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/dpeng/dpeng/internal/accept"
)

const redialInterval = 50 * time.Millisecond

// Dial makes one attempt to connect to a TCP address. It fails after IdleTimeout,
// unless that is 0.
func (p *Protocol[M]) Dial(ctx context.Context, address string) (*Conn[M], error) {
	conn, err := (&net.Dialer{Timeout: p.IdleTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return p.Open(conn), nil
}

// DialWithRetry connects to a peer that may not be listening yet, and retries until
// timeout expires. It calls getAddress before each attempt, and skips the attempt if the
// address is empty. If ctx is done first, it returns ctx.Err().
func (p *Protocol[M]) DialWithRetry(ctx context.Context, timeout time.Duration, getAddress func() string) (*Conn[M], error) {
	dialCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cause := errors.New("its process has not started")
	for dialCtx.Err() == nil {
		if address := getAddress(); address != "" {
			c, err := p.Dial(dialCtx, address)
			if err == nil {
				return c, nil
			} else if dialCtx.Err() == nil {
				cause = err
			}
		}
		select {
		case <-dialCtx.Done():
		case <-time.After(redialInterval):
		}
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, fmt.Errorf("the peer has not been reached in %v: %w", timeout, cause)
}

// Accept starts the protocol on a server's conn and receives the client's hello
// message. On failure it sends the error to the client and closes conn.
func (p *Protocol[M]) Accept(ctx context.Context, conn net.Conn) (c *Conn[M], hello M, err error) {
	c = p.Open(conn)
	if hello, err = c.Receive(ctx, p.HelloTimeout); err != nil {
		c.CloseWithError(err)
		return nil, hello, err
	}
	return c, hello, nil
}

// Serve calls handle in a new goroutine for each connection, with at most
// maxConnections calls running at once. Further clients wait in the listen backlog.
// handle owns its connection, and must return soon after ctx is done.
//
// Serve closes listener and waits for every handler before it returns. Its result is
// nil if ctx is done, or else the error that made the listener unusable.
func Serve(ctx context.Context, listener net.Listener, maxConnections int, logger *slog.Logger, handle func(net.Conn)) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	// A second Close would return while the first still holds the descriptor. OnceFunc waits.
	closeListener := sync.OnceFunc(func() { _ = listener.Close() })
	defer closeListener()
	defer context.AfterFunc(ctx, closeListener)()
	for semaphore := make(chan struct{}, maxConnections); ; {
		semaphore <- struct{}{}
		conn, err := accept.Next(listener.Accept, logger)
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		handlers.Go(func() {
			defer func() { <-semaphore }()
			handle(conn)
		})
	}
}
