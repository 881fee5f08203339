package process

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/rpc"
	"os"
	"sync"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// streamDepth is how many requests a stream keeps outstanding.
const streamDepth = 16

// A Node is the program that a child process runs. Its exported methods are the RPCs that
// the test calls. Those in this file drive one engine with one QP.
type Node struct {
	engine       *engine.Engine
	qp           *qp.QP
	regions      map[hw.Key]hw.MR
	logged       assert.Log
	helloReplies chan []byte

	mu      sync.Mutex
	changed sync.Cond
	stream  Stream
	stats   StreamStats
	report  Report

	ctx    context.Context
	cancel func()
	loops  sync.WaitGroup
}

// None is the argument or result of a call that has none.
type None = struct{}

// serveRPC serves calls on standard input and output until the test closes them.
func serveRPC() error {
	n := &Node{regions: map[hw.Key]hw.MR{}, helloReplies: make(chan []byte, 1)}
	n.changed.L = &n.mu
	n.report.Rounds = map[string]int{}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	if err := rpc.Register(n); err != nil {
		return err
	}
	rpc.ServeConn(pipePair{os.Stdin, os.Stdout})
	n.cancel()
	if n.engine == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), assert.Timeout)
	defer cancel()
	return n.engine.Close(ctx)
}

type pipePair struct {
	io.Reader
	io.WriteCloser
}

func (n *Node) Open(device string, endpoint *hw.Endpoint) (err error) {
	if n.engine, err = engine.Open(engine.Config{Device: device, Logger: n.logged.Logger()}); err != nil {
		return err
	}
	queue, err := n.engine.NewCQ(0)
	if err != nil {
		return err
	}
	if n.qp, err = n.engine.NewQP(engine.QPConfig{SendCQ: queue}); err != nil {
		return err
	}
	pid, err := n.engine.Spawn(n.receive)
	if err != nil {
		return err
	}
	*endpoint = n.qp.Endpoint()
	return queue.Subscribe(pid)
}

// Connect sets no ACK timeout, so that only the link can notice a dead peer.
func (n *Node) Connect(remote hw.Endpoint, _ *None) error {
	attr := hw.NewQPAttr(n.qp.Endpoint(), remote)
	attr.Timeout = 0
	return n.qp.ConnectWith(attr)
}

func (n *Node) GetState(_ None, state *hw.State) (err error) {
	*state, _, err = n.qp.Query()
	return err
}

func (n *Node) HasLogLine(parts []string, found *bool) error {
	*found = n.logged.HasLine(parts...)
	return nil
}

// A Region describes memory to register.
type Region struct {
	Data          []byte
	Access        hw.Access
	OnHeap        bool // from the Go heap instead of Alloc
	InOtherDomain bool // in another protection domain than the QP
}

func (n *Node) Register(r Region, remote *hw.Remote) (err error) {
	domain := n.engine.Domain
	if r.InOtherDomain {
		if domain, err = n.engine.NewDomain(); err != nil {
			return err
		}
	}
	var mr hw.MR
	if r.OnHeap {
		mr, err = domain.Register(r.Data, r.Access)
	} else if mr, err = domain.Alloc(len(r.Data), r.Access); err == nil {
		copy(mr.Bytes(), r.Data)
	}
	if err != nil {
		return err
	}
	*remote = mr.Remote()
	n.regions[remote.RKey] = mr
	return nil
}

func (n *Node) Deregister(region hw.Remote, _ *None) error {
	return n.regions[region.RKey].Deregister()
}

func (n *Node) ReadRegion(region hw.Remote, data *[]byte) error {
	// A peer's writes are ordered with this call through other processes, which the race
	// detector cannot see. Query acquires the lock under which the HCA executes them.
	_, _, before := n.qp.Query()
	*data = bytes.Clone(n.regions[region.RKey].Bytes())
	_, _, after := n.qp.Query()
	return errors.Join(before, after)
}

// A Stream is a series of requests that stops at the first failure. The requests cycle
// through Size-byte slices of the Local region.
type Stream struct {
	Op            hw.Opcode // or OpRecv
	Local, Remote hw.Remote
	Size          int
	Count         uint64
}

// StreamStats count the requests of a stream.
type StreamStats struct {
	Posted, Completed, Succeeded uint64
	Failure                      hw.Status // the first unsuccessful status
	OrderError                   string    // describes the first out-of-order completion
}

func (n *Node) StartStream(s Stream, _ *None) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stream, n.stats = s, StreamStats{}
	return n.post()
}

// post posts requests until streamDepth are outstanding. The caller holds n.mu.
func (n *Node) post() (err error) {
	s, t := n.stream, &n.stats
	local := n.regions[s.Local.RKey]
	for ; t.Posted < min(s.Count, t.Succeeded+streamDepth); t.Posted++ {
		sgl := []hw.SGE{local.SGE(int(t.Posted)*s.Size%len(local.Bytes()), s.Size)}
		if s.Op == hw.OpRecv {
			_, err = n.qp.PostRecv([]hw.RecvWR{{ID: t.Posted, SGL: sgl}})
		} else {
			_, err = n.qp.PostSend([]hw.SendWR{{ID: t.Posted, Op: s.Op, SGL: sgl, Remote: s.Remote}})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) receive(ctx actor.Context) {
	batch, ok := ctx.Message().(*cq.Batch)
	if !ok {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	defer n.changed.Broadcast()
	t := &n.stats
	for c := range batch.All() {
		if c.ID != t.Completed || t.Failure != hw.Success && c.Status != hw.Flushed {
			t.OrderError = cmp.Or(t.OrderError, fmt.Sprintf("request %d completed with %q, expected request %d", c.ID, c.Status, t.Completed))
		}
		t.Completed++
		if t.Failure = cmp.Or(t.Failure, c.Status); t.Failure == hw.Success {
			t.Succeeded++
		}
	}
	if err := n.post(); err != nil && !errors.Is(err, hw.ErrClosed) {
		t.OrderError = cmp.Or(t.OrderError, err.Error())
	}
}

// WaitForCompletions returns when count more requests have succeeded, or none is
// outstanding.
func (n *Node) WaitForCompletions(count uint64, stats *StreamStats) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for from := n.stats.Succeeded; n.stats.Succeeded-from < count && n.stats.Completed < n.stats.Posted; {
		n.changed.Wait()
	}
	*stats = n.stats
	return nil
}

// Close closes the engine, after which no completion is delivered.
func (n *Node) Close(_ None, stats *StreamStats) error {
	return errors.Join(n.engine.Close(context.Background()), n.WaitForCompletions(0, stats))
}
