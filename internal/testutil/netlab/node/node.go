// Package node runs a software HCA on a host of package netlab, for tests that
// post and poll one request at a time.
package node

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

const port = 1

// A Node is a QP with its CQ and one region, on a udp device.
type Node struct {
	Self hw.Endpoint
	PD   hw.PD
	MR   hw.MR

	tb     testing.TB
	device hw.Device
	cq     hw.CQ
	qp     hw.QP
}

// Config describes a node.
type Config struct {
	Addr    netip.Addr
	AnyPort bool // instead of UDP port 4791
	Type    hw.QPType
	Memory  []byte // the initial contents of the region
	Access  hw.Access
}

// Open opens a node, whose device is polled until the test ends. The test then fails if a
// packet was corrupt, misaddressed or could not be sent.
func Open(tb testing.TB, host *netlab.Host, cfg Config) *Node {
	tb.Helper()
	n := &Node{tb: tb}
	name := cfg.Addr.String()
	if cfg.AnyPort {
		name = netip.AddrPortFrom(cfg.Addr, 0).String()
	}
	host.Do(func() { n.device = assert.Must(soft.Open(soft.Config{Name: "udp:" + name}))(tb) })
	var polling sync.WaitGroup
	polling.Go(func() { n.pollUntilDone(tb.Context()) })
	tb.Cleanup(func() {
		polling.Wait()
		c := n.Counters()
		if tb.Failed() || c.BadICRC+c.Malformed+c.WrongSource+c.BadPKey+c.BadQKey+c.SendFailed > 0 {
			tb.Errorf("counters of %v: %+v", cfg.Addr, c)
		}
		assert.OK(tb, n.device.Close())
	})
	return n.NewSibling(cfg)
}

// NewSibling returns another node on n's device.
func (n *Node) NewSibling(cfg Config) *Node {
	tb := n.tb
	tb.Helper()
	n = &Node{tb: tb, device: n.device}
	n.PD = assert.Must(n.device.NewPD())(tb)
	n.MR = assert.Must(n.PD.Alloc(len(cfg.Memory), cfg.Access))(tb)
	copy(n.MR.Bytes(), cfg.Memory)
	n.cq = assert.Must(n.device.NewCQ(256))(tb)
	n.qp = assert.Must(n.PD.NewQP(hw.QPConfig{Type: cfg.Type, SendCQ: n.cq}))(tb)
	n.Self = assert.Must(hw.NewEndpoint(n.device, n.qp, port, 0))(tb)
	return n
}

func (n *Node) pollUntilDone(ctx context.Context) {
	for ctx.Err() == nil {
		if n.device.NextEvent().Kind == hw.EventNone {
			select {
			case <-n.device.Notify():
			case <-ctx.Done():
			}
		}
	}
}

// Connect moves the QP to RTS.
func (n *Node) Connect(attr hw.QPAttr) {
	n.tb.Helper()
	assert.OK(n.tb, hw.Connect(n.qp, attr))
}

// Post posts a request to the send queue.
func (n *Node) Post(wr hw.SendWR) {
	n.tb.Helper()
	assert.Must(n.qp.PostSend([]hw.SendWR{wr}))(n.tb)
}

// PostRecv posts a receive for a part of the region.
func (n *Node) PostRecv(off, size int) {
	n.tb.Helper()
	assert.Must(n.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{n.MR.SGE(off, size)}}}))(n.tb)
}

// WaitForCompletion waits for a completion.
func (n *Node) WaitForCompletion() hw.Completion {
	n.tb.Helper()
	var c [1]hw.Completion
	assert.WaitUntil(n.tb, "a completion", func() bool { return assert.Must(n.cq.Poll(c[:]))(n.tb) == 1 })
	return c[0]
}

// Counters returns the port's counters.
func (n *Node) Counters() hw.Counters {
	n.tb.Helper()
	return assert.Must(n.device.Counters(port))(n.tb)
}

// CheckBytes fails the test, and reports the first difference, unless actual equals expected.
func CheckBytes(tb testing.TB, what string, actual, expected []byte) {
	tb.Helper()
	assert.Equal(tb, "length of "+what, len(actual), len(expected))
	for i := range expected {
		if actual[i] != expected[i] {
			tb.Fatalf("%s: byte %d of %d is %#02x, expected %#02x", what, i, len(expected), actual[i], expected[i])
		}
	}
}
