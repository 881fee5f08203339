// Package ping checks that a peer is reachable and transfers data correctly. It
// implements the protocol of rdma-core's rping, which can be the client or the server.
//
// In one ping the client sends the descriptor of a source buffer, which the server
// fetches with an RDMA read, and then that of a sink buffer, to which the server
// returns the data with an RDMA write. The server acknowledges each step with a
// send. The client then compares the two buffers.
package ping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

const (
	// DefaultPort is rping's service port.
	DefaultPort = 7174
	// DefaultSize is rping's default payload size, in bytes.
	DefaultSize = 64
	// MaxSize is the largest payload size. rping supports at most 65,535 bytes.
	MaxSize = 1 << 20
)

// ErrCorrupt means that the data that the server wrote back differs from the data that it read.
var ErrCorrupt = errors.New("data mismatch")

// Options configures a client. The zero value selects the defaults.
type Options struct {
	Count    int           // number of pings; by default, until the context is done
	Size     int           // payload bytes; default [DefaultSize]
	Interval time.Duration // the pause between two pings
	Timeout  time.Duration // to connect, and for each ping; default 10 s
}

// A Result summarizes the verified pings. The duration of a ping covers all its
// round trips.
type Result struct {
	Format int            `json:"format"` // 1
	Local  netip.AddrPort `json:"local"`
	Remote netip.AddrPort `json:"remote"`
	MTU    hw.MTU         `json:"mtu"`
	Size   int            `json:"size"`
	Pings  int            `json:"pings"`
	Min    time.Duration  `json:"min_ns"`
	Mean   time.Duration  `json:"mean_ns"`
	Max    time.Duration  `json:"max_ns"`
}

// Run connects to the server at address ("host:port"), pings it and disconnects.
// It calls onPing, if not nil, after each ping. It stops at the first error or when
// ctx is done, and always returns the result of the completed pings.
func Run(ctx context.Context, e *engine.Engine, address string, opts Options, onPing func(Result, time.Duration)) (r Result, err error) {
	opts.Size, opts.Timeout = cmp.Or(opts.Size, DefaultSize), cmp.Or(opts.Timeout, 10*time.Second)
	s := newSession(e)
	defer func() { err = errors.Join(err, s.close()) }()
	if r, err = s.dial(ctx, address, opts); err != nil {
		return r, err
	}
	for total := time.Duration(0); ; {
		elapsed, err := s.ping(ctx, r.Pings, opts)
		if r.Pings == 0 && opts.Size > DefaultSize && errors.Is(err, hw.ErrDisconnected) {
			err = fmt.Errorf("%w: an rping server needs -S %d too", err, opts.Size)
		}
		if err != nil {
			return r, fmt.Errorf("ping %d: %w", r.Pings+1, err)
		}
		r.Pings, total = r.Pings+1, total+elapsed
		r.Min, r.Mean, r.Max = min(cmp.Or(r.Min, elapsed), elapsed), total/time.Duration(r.Pings), max(r.Max, elapsed)
		if onPing != nil {
			onPing(r, elapsed)
		}
		if r.Pings == opts.Count {
			return r, nil
		}
		select {
		case <-time.After(opts.Interval):
		case <-ctx.Done():
			return r, context.Cause(ctx)
		}
	}
}

func (s *session) dial(ctx context.Context, address string, opts Options) (Result, error) {
	if err := checkSize(opts.Size); err != nil {
		return Result{}, err
	}
	if err := s.ensureBuffer(2*opts.Size, hw.LocalWrite|hw.RemoteRead|hw.RemoteWrite); err != nil {
		return Result{}, err
	}
	cfg := s.connConfig()
	cfg.Timeout = opts.Timeout
	conn, err := s.engine.DialWith(ctx, address, cfg)
	if err != nil {
		return Result{}, err
	}
	_, attr, err := conn.Query()
	return Result{Format: 1, Local: conn.LocalAddr(), Remote: conn.RemoteAddr(), MTU: attr.MTU, Size: opts.Size}, err
}

func checkSize(size int) error {
	if size < 1 || size > MaxSize {
		return fmt.Errorf("%w: ping size is %d bytes, expected 1 to %d", hw.ErrLimit, size, MaxSize)
	}
	return nil
}

func (s *session) ping(ctx context.Context, number int, opts Options) (time.Duration, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, opts.Timeout, fmt.Errorf("%w within %v: is it a ping server?", hw.ErrTimeout, opts.Timeout))
	defer cancel()
	source, sink := s.data.Bytes()[:opts.Size], s.data.Bytes()[opts.Size:][:opts.Size]
	fillPayload(source, number)
	for i := range sink {
		sink[i] = ^source[i]
	}

	start := time.Now()
	for _, offset := range []int{0, opts.Size} {
		buffer := s.data.Remote().Add(offset)
		if err := s.send(ctx, bufferDescriptor{buffer.Addr, buffer.RKey, uint32(opts.Size)}); err != nil {
			return 0, err
		}
		if _, err := s.receive(ctx); err != nil {
			return 0, err
		}
	}
	elapsed := time.Since(start)
	for i := range source {
		if sink[i] != source[i] {
			return 0, fmt.Errorf("%w: byte %d is %#02x, expected %#02x", ErrCorrupt, i, sink[i], source[i])
		}
	}
	return elapsed, nil
}

// fillPayload writes the NUL-terminated text of ping number to b. rping's server
// prints the payload, and writes it back only up to its first zero byte.
func fillPayload(b []byte, number int) {
	const first, letterCount = 'A', 'z' - 'A' + 1
	for i := copy(b, fmt.Sprintf("rdma-ping-%d: ", number)); i < len(b); i++ {
		b[i] = byte(first + (number+i)%letterCount)
	}
	b[len(b)-1] = 0
}
