package process

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/engine/netconn"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// errViolation marks an error that a killed or stopped peer cannot explain.
var errViolation = errors.New("guarantee violated")

// A testConn is one end of a connection. Both ends run the same rounds.
type testConn interface {
	// runRound sends block, and expects the same from the peer.
	runRound(block []byte) error
	Close() error
}

const maxBlockSize = 32 << 10

var blockData = assert.RandomBytes(1, 2*maxBlockSize)

// getBlock returns the data of a round.
func getBlock(round int) []byte { return blockData[round%maxBlockSize:][:1+round*7919%maxBlockSize] }

func compareBlock(actual, expected []byte) error {
	if !bytes.Equal(actual, expected) {
		return fmt.Errorf("%w: the %d bytes received differ from the %d sent", errViolation, len(actual), len(expected))
	}
	return nil
}

// ConnSettings configure a connection.
type ConnSettings struct {
	Level     string // a key of levels
	Address   string
	Window    int
	Timeout   time.Duration
	KeepAlive time.Duration
}

// An openFunc dials or accepts one connection.
type openFunc func(context.Context) (testConn, error)

// levels has a constructor for each API level. If serve is set, it listens and returns an
// accept function, and otherwise a dial function.
var levels = map[string]func(e *engine.Engine, t ConnSettings, serve bool) (openFunc, error){
	"netconn": func(e *engine.Engine, t ConnSettings, serve bool) (openFunc, error) {
		cfg := netconn.Config{Window: t.Window, Timeout: t.Timeout, KeepAlive: t.KeepAlive}
		if !serve {
			return func(ctx context.Context) (testConn, error) { return newNetconnConn(cfg.Dial(ctx, e, t.Address)) }, nil
		}
		l, err := cfg.Listen(e, t.Address)
		return func(context.Context) (testConn, error) { return newNetconnConn(l.Accept()) }, err
	},
	"blocking": func(e *engine.Engine, t ConnSettings, serve bool) (openFunc, error) {
		cfg := blocking.Config{Window: t.Window, Timeout: t.Timeout, KeepAlive: t.KeepAlive}
		open := func(ctx context.Context) (*blocking.Conn, error) { return cfg.Dial(ctx, e, t.Address) }
		if serve {
			l, err := cfg.Listen(e, t.Address)
			if err != nil {
				return nil, err
			}
			open = l.Accept
		}
		return func(ctx context.Context) (testConn, error) {
			c, err := open(ctx)
			return &blockingConn{Conn: c, engine: e}, err
		}, nil
	},
	"actors": func(e *engine.Engine, t ConnSettings, serve bool) (openFunc, error) {
		cfg := engine.ConnConfig{Timeout: t.Timeout, KeepAlive: t.KeepAlive}
		open := func(ctx context.Context) (*engine.Conn, error) { return e.DialWith(ctx, t.Address, cfg) }
		if serve {
			l, err := e.Listen(t.Address)
			if err != nil {
				return nil, err
			}
			open = func(ctx context.Context) (*engine.Conn, error) { return l.AcceptWith(ctx, cfg) }
		}
		return func(ctx context.Context) (testConn, error) {
			c, err := open(ctx)
			return &actorConn{Conn: c, engine: e}, err
		}, nil
	},
}

type netconnConn struct{ net.Conn }

func newNetconnConn(c net.Conn, err error) (testConn, error) { return netconnConn{c}, err }

func (s netconnConn) runRound(block []byte) error {
	actual := make([]byte, len(block))
	if err := cmp.Or(assert.Err(s.Write(block)), assert.Err(io.ReadFull(s, actual))); err != nil {
		return err
	}
	return compareBlock(actual, block)
}

// A blockingConn writes each block to the peer's region, and reads it back.
type blockingConn struct {
	*blocking.Conn
	engine *engine.Engine
	mr     hw.MR
}

func (c *blockingConn) runRound(block []byte) (err error) {
	if c.mr == nil {
		if c.mr, err = c.engine.Alloc(maxBlockSize, hw.FullAccess); err != nil {
			return err
		}
	}
	var (
		ctx           = context.Background()
		descriptor, _ = blocking.RegionOf(c.mr).MarshalBinary()
		peerRegion    blocking.Region
	)
	if err := cmp.Or(c.Send(ctx, descriptor), assert.Err(c.Recv(ctx, descriptor)), peerRegion.UnmarshalBinary(descriptor)); err != nil {
		return err
	}
	memory, actual := c.Memory(ctx, peerRegion), make([]byte, len(block))
	if err := cmp.Or(assert.Err(memory.WriteAt(block, 0)), assert.Err(memory.ReadAt(actual, 0))); err != nil {
		return err
	}
	return compareBlock(actual, block)
}

func (c *blockingConn) Close() error {
	err := c.Conn.Close()
	if c.mr != nil {
		err = errors.Join(err, c.mr.Close())
	}
	return err
}

// An actorConn posts a send and a receive in each round. Each must complete exactly once.
type actorConn struct {
	*engine.Conn
	engine      *engine.Engine
	mr          hw.MR
	handler     *actor.PID
	completions chan hw.Completion
	roundCount  uint64
}

func (p *actorConn) prepare() (err error) {
	if p.mr, err = p.engine.Alloc(2*maxBlockSize, hw.LocalWrite); err != nil {
		return err
	}
	p.completions = make(chan hw.Completion, 16)
	p.handler, err = p.engine.Spawn(func(ctx actor.Context) {
		if batch, ok := ctx.Message().(*cq.Batch); ok {
			for c := range batch.All() {
				p.completions <- *c
			}
		}
	})
	if err != nil {
		return err
	}
	return p.SendCQ.Subscribe(p.handler)
}

func (p *actorConn) runRound(block []byte) error {
	if p.roundCount++; p.roundCount == 1 {
		if err := p.prepare(); err != nil {
			return err
		}
	}
	in, out := p.mr.SGE(0, maxBlockSize), p.mr.SGE(maxBlockSize, len(block))
	copy(out.Buf, block)
	recvs, recvErr := p.PostRecv([]hw.RecvWR{{ID: p.roundCount, SGL: []hw.SGE{in}}})
	sends, sendErr := p.PostSend([]hw.SendWR{{ID: p.roundCount, Op: hw.OpSend, SGL: []hw.SGE{out}}})
	err := errors.Join(recvErr, sendErr)
	for range recvs + sends {
		switch c := <-p.completions; {
		case c.ID != p.roundCount:
			return fmt.Errorf("%w: request %d completed in round %d", errViolation, c.ID, p.roundCount)
		case c.Status != hw.Success:
			err = errors.Join(err, c.Status)
		case c.Op.IsRecv():
			err = errors.Join(err, compareBlock(in.Buf[:c.Len], block))
		}
	}
	return err
}

func (p *actorConn) Close() error {
	err := p.Conn.Close()
	<-p.SendCQ.Done()
	if p.handler != nil {
		p.engine.System().Root.Stop(p.handler)
	}
	if len(p.completions) > 0 {
		err = fmt.Errorf("%w: a request completed twice", errViolation)
	}
	if p.mr != nil {
		err = errors.Join(err, p.mr.Close())
	}
	return err
}
