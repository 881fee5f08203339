package main

import (
	"context"
	"errors"
	"os"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// The IP packet is at packetOffset in every buffer. It is preceded by the IPoIB header while
// the HCA owns the buffer, and by the TUN header while the kernel does.
const (
	ipoibSize    = 4
	packetOffset = hw.GRHSize + ipoibSize
	bufferSize   = hw.GRHSize + 4096

	depth = 256 // buffers per direction; the receive buffers come first
)

// A bridge moves packets between a TUN device and a UD QP.
type bridge struct {
	memory   hw.MR
	cq       *cq.CQ
	qp       *qp.QP
	free     chan uint64 // IDs of the free send buffers
	trustHCA bool        // the kernel skips checksums that the HCA has verified

	sent, offloaded, received, verified atomic.Uint64
}

func newBridge(e *engine.Engine, trustHCA bool) (_ *bridge, err error) {
	b := &bridge{free: make(chan uint64, depth), trustHCA: trustHCA}
	if b.memory, err = e.Alloc(2*depth*bufferSize, hw.LocalWrite); err != nil {
		return nil, err
	}
	if b.cq, err = e.NewCQ(2 * depth); err != nil {
		return nil, err
	}
	if b.qp, err = e.NewQP(engine.QPConfig{Type: hw.UD, SendCQ: b.cq, SendDepth: depth, RecvDepth: depth}); err != nil {
		return nil, err
	}
	for id := range uint64(depth) {
		b.free <- depth + id
		if err := b.postReceive(id); err != nil {
			return nil, err
		}
	}
	return b, nil
}

func (b *bridge) buffer(id uint64) hw.SGE { return b.memory.SGE(int(id)*bufferSize, bufferSize) }

func (b *bridge) postReceive(id uint64) error {
	_, err := b.qp.PostRecv([]hw.RecvWR{{ID: id, SGL: []hw.SGE{b.buffer(id)}}})
	return err
}

// run forwards packets until ctx is canceled or an error occurs. It closes tun.
func (b *bridge) run(ctx context.Context, e *engine.Engine, tun *os.File, peer *hw.Dest) error {
	running, stop := context.WithCancelCause(ctx)
	context.AfterFunc(running, func() { _ = tun.Close() }) // Close unblocks Read.

	handler, err := e.Spawn(func(c actor.Context) {
		if batch, ok := c.Message().(*cq.Batch); ok {
			for completion := range batch.All() {
				if err := b.handleCompletion(completion, tun); err != nil {
					stop(err)
				}
			}
		}
	})
	if err == nil {
		err = b.cq.Subscribe(handler)
	}
	for err == nil {
		select {
		case id := <-b.free:
			err = b.send(id, tun, peer)
		case <-running.Done():
			err = running.Err()
		}
	}
	if stop(err); ctx.Err() != nil {
		return nil
	}
	return context.Cause(running)
}

// send reads the next packet from tun into buffer id, and posts it to peer.
func (b *bridge) send(id uint64, tun *os.File, peer *hw.Dest) error {
	sge := b.buffer(id)
	n, err := tun.Read(sge.Buf[packetOffset-tunHeaderSize:])
	if err != nil {
		return err
	}
	p, flags := packet(sge.Buf[packetOffset:][:n-tunHeaderSize]), hw.FillIPCsum
	if p.deferChecksum(sge.Buf[packetOffset-tunHeaderSize:]) {
		flags |= hw.FillL4Csum
		b.offloaded.Inc()
	}
	sge.Buf = sge.Buf[packetOffset-ipoibSize : packetOffset+len(p)]
	p.putIPoIBHeader(sge.Buf)
	b.sent.Inc()
	_, err = b.qp.PostSend([]hw.SendWR{{ID: id, Op: hw.OpSend, Flags: flags, SGL: []hw.SGE{sge}, Dest: peer}})
	return err
}

// handleCompletion frees a send's buffer, or writes a received packet to tun.
func (b *bridge) handleCompletion(c *hw.Completion, tun *os.File) error {
	if c.Op != hw.OpRecv {
		b.free <- c.ID
		return c.Err()
	}
	if c.Err() == nil && c.Len > packetOffset {
		frame := b.buffer(c.ID).Buf[packetOffset-tunHeaderSize : c.Len]
		if b.received.Inc(); c.CsumOK() {
			b.verified.Inc()
		}
		packet(frame[tunHeaderSize:]).putTUNHeader(frame, b.trustHCA && c.CsumOK())
		// As on any interface, a packet that the kernel rejects is dropped.
		if _, err := tun.Write(frame); errors.Is(err, os.ErrClosed) {
			return err
		}
	}
	return b.postReceive(c.ID)
}
