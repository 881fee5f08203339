package soft_test

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

var simSeeds = flag.Int("seeds", 24, "seeds to simulate; replay one with -run 'Simulation/seed=N$'")

const (
	simOps     = 150
	simMaxSize = 100 * simMTU // Several windows, and several read requests.
	simMemory  = 8 + 2*simOps*simMaxSize
)

// A simOp is one request. Requests share no memory, except the counter of the atomics.
type simOp struct {
	wr            hw.SendWR
	local, remote []byte
	expected      []byte // the contents of local and remote after completion
}

// A simFlow is the requests from one QP to the other, and their progress.
type simFlow struct {
	from, to *simQP
	ops      []simOp
	recvOps  []*simOp // the requests that consume a receive

	posted, completed     int
	recvsPosted, received int
}

// newSimFlow generates random requests. Each QP's memory holds a counter, the buffers of
// its own requests, and the buffers of its peer's requests, in that order.
func newSimFlow(n *simNet, from, to *simQP) *simFlow {
	f := &simFlow{from: from, to: to, ops: make([]simOp, simOps)}
	kinds := []hw.Opcode{hw.OpSend, hw.OpSendImm, hw.OpWrite, hw.OpWriteImm, hw.OpRead, hw.OpFetchAdd}
	var adds uint64
	for i, slotIndex := range n.random.Perm(simOps) { // The order is random, so that some requests are split.
		op, kind := &f.ops[i], kinds[n.random.IntN(len(kinds))]
		sizes := []int{0, 1 + n.random.IntN(simMTU), simMTU * (1 + n.random.IntN(3)), n.random.IntN(8 * simMTU), n.random.IntN(simMaxSize)}
		op.expected = make([]byte, sizes[n.random.IntN(len(sizes))])
		for j := range op.expected {
			op.expected[j] = byte(n.random.Uint32())
		}
		local, remote := 8+slotIndex*simMaxSize, 8+(simOps+slotIndex)*simMaxSize
		if kind == hw.OpFetchAdd {
			op.expected, remote = binary.NativeEndian.AppendUint64(nil, adds), 0
			adds++
		}
		op.wr = hw.SendWR{
			ID: uint64(i), Op: kind, Imm: uint32(i), Operand: 1,
			SGL: []hw.SGE{from.mr.SGE(local, len(op.expected))}, Remote: to.mr.Remote().Add(remote),
		}
		if i < simOps-1 && n.randomBool(0.5) {
			op.wr.Flags = hw.Unsignaled
		}
		if n.randomBool(0.1) {
			op.wr.Flags |= hw.Fence
		}
		op.local, op.remote = op.wr.SGL[0].Buf, to.mr.SGE(remote, len(op.expected)).Buf
		switch kind {
		case hw.OpRead:
			copy(op.remote, op.expected)
		case hw.OpFetchAdd:
			op.remote = op.local
		default:
			copy(op.local, op.expected)
		}
		if kind.IsSend() || kind == hw.OpWriteImm {
			f.recvOps = append(f.recvOps, op)
		}
	}
	return f
}

func (f *simFlow) isDone() bool { return f.completed == len(f.ops) && f.received == len(f.recvOps) }

// postRandomRequests posts some requests, and some receives, often late enough for an RNR NAK.
func (f *simFlow) postRandomRequests(t *testing.T) {
	t.Helper()
	n := f.from.net
	for ; f.posted < min(len(f.ops), f.completed+100) && n.randomBool(0.7); f.posted++ {
		assert.Must(f.from.qp.PostSend([]hw.SendWR{f.ops[f.posted].wr}))(t)
	}
	for ; f.recvsPosted < min(len(f.recvOps), f.received+8) && n.randomBool(0.1); f.recvsPosted++ {
		op := f.recvOps[f.recvsPosted]
		sgl := []hw.SGE{{Buf: op.remote, LKey: f.to.mr.Remote().RKey}}
		assert.Must(f.to.qp.PostRecv([]hw.RecvWR{{ID: op.wr.ID, SGL: sgl}}))(t)
	}
}

// checkSendCompletion checks c, which also completes the unsignaled requests before it.
func (f *simFlow) checkSendCompletion(t *testing.T, c hw.Completion) {
	t.Helper()
	for signaled := false; !signaled; f.completed++ {
		op := &f.ops[f.completed]
		signaled = op.wr.Flags&hw.Unsignaled == 0
		if signaled && c.ID != op.wr.ID || !bytes.Equal(op.local, op.expected) || !bytes.Equal(op.remote, op.expected) {
			t.Fatalf("completion %d: request %d, a %v of %d bytes, is out of order or has wrong data", c.ID, f.completed, op.wr.Op, len(op.expected))
		}
	}
}

func (f *simFlow) checkRecvCompletion(t *testing.T, c hw.Completion) {
	t.Helper()
	op := f.recvOps[f.received]
	f.received++
	if c.ID != op.wr.ID || int(c.Len) != len(op.expected) || !bytes.Equal(op.remote, op.expected) ||
		op.wr.Op != hw.OpSend && c.Imm != op.wr.Imm {
		t.Fatalf("receive %+v, expected the %v %d of %d bytes", c, op.wr.Op, op.wr.ID, len(op.expected))
	}
}

// simulate runs RC traffic both ways, and returns a digest of the run.
func simulate(t *testing.T, seed uint64) (digest uint64, counters hw.Counters) {
	t.Helper()
	n := newSimNet(seed)
	n.simFaults = simFaults{
		loss:      []float64{0.2, 0, 0.01, 0.05}[seed%4],
		duplicate: []float64{0.1, 0, 0.01}[seed%3],
		reorder:   []float64{0.1, 0, 0.01, 0, 0.3}[seed%5],
		corrupt:   0.02 * n.random.Float64(),
		mark:      0.02 * n.random.Float64(),
	}
	reads := []int{1, 2, 16, 128}[n.random.IntN(4)]
	a, b := n.newQPPair(t, hw.RC, simMemory, func(attr *hw.QPAttr) { attr.InitiatorDepth, attr.ResponderResources = reads, reads })
	flows := []*simFlow{newSimFlow(n, a, b), newSimFlow(n, b, a)}

	var partitionEnd time.Duration
	for deadline := n.now + 10*time.Minute; !flows[0].isDone() || !flows[1].isDone(); n.step() {
		if n.now > deadline {
			t.Fatalf("timeout after ten simulated minutes: %d and %d requests completed", flows[0].completed, flows[1].completed)
		}
		if n.partitioned = n.now < partitionEnd; !n.partitioned && n.randomBool(0.0005) {
			partitionEnd = n.now + time.Duration(n.random.Int64N(int64(700*time.Millisecond)))
		}
		for i, f := range flows {
			f.postRandomRequests(t)
			for _, c := range f.from.poll(t) {
				if assert.OK(t, c.Err()); c.Op.IsRecv() {
					flows[1-i].checkRecvCompletion(t, c)
				} else {
					f.checkSendCompletion(t, c)
				}
			}
		}
	}

	// Packets that are still in flight must have no effect.
	n.partitioned = false
	n.runFor(10 * time.Millisecond)
	for _, f := range flows {
		adds := 0
		for _, op := range f.ops {
			if !bytes.Equal(op.remote, op.expected) {
				t.Fatalf("the data of request %d changed after its completion", op.wr.ID)
			}
			if op.wr.Op == hw.OpFetchAdd {
				adds++
			}
		}
		assert.Equal(t, "counter", binary.NativeEndian.Uint64(f.to.mr.Bytes()), uint64(adds))
		assert.Equal(t, "late completions", len(f.from.poll(t)), 0)
	}
	return n.trace.Sum64(), a.counters(t)
}

func TestSimulation(t *testing.T) {
	for seed := range uint64(*simSeeds) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { simulate(t, seed) })
	}
}

func TestSeedReplaysTheSameFaults(t *testing.T) {
	first, c := simulate(t, 0)
	second, _ := simulate(t, 0)
	assert.Equal(t, "digest", second, first)
	if min(c.Retransmits, c.Timeouts, c.Duplicates, c.OutOfOrder, c.RNRNAKs, c.Congestion, c.BadICRC) == 0 {
		t.Errorf("a kind of fault never happened: %+v", c)
	}
}

func TestDeadPeerExhaustsRetriesOnTime(t *testing.T) {
	for _, retries := range []int{0, 3, 7} {
		const timeout = 50 * time.Millisecond
		n := newSimNet(1)
		a, _ := n.newQPPair(t, hw.RC, 8, func(attr *hw.QPAttr) { attr.Timeout, attr.Retries = timeout, retries })
		n.partitioned = true
		assert.Must(a.qp.PostSend([]hw.SendWR{{ID: 1}, {ID: 2}}))(t)

		n.runFor(timeout*time.Duration(retries+1) - time.Millisecond)
		assert.Equal(t, "completions before the bound", len(a.poll(t)), 0)
		n.runFor(4 * time.Millisecond)
		assert.Equal(t, "completions", a.poll(t), []hw.Completion{
			{ID: 1, QPN: a.qp.Num(), Status: hw.RetryExceeded},
			{ID: 2, QPN: a.qp.Num(), Status: hw.Flushed},
		})
		if sent := a.counters(t).Timeouts; int(sent) <= retries {
			t.Errorf("%d retransmissions with Retries %d, expected more: only a whole Timeout counts as a retry", sent, retries)
		}
	}
}

func TestUnreliableMessagesArriveWholeOrNotAtAll(t *testing.T) {
	const messages, size = 100, 3*simMTU + 1
	n := newSimNet(1)
	n.simFaults = simFaults{loss: 0.05, duplicate: 0.02, reorder: 0.02, corrupt: 0.02}
	a, b := n.newQPPair(t, hw.UC, messages*size, nil)
	for i := range messages {
		sge := a.mr.SGE(i*size, size)
		copy(sge.Buf, bytes.Repeat([]byte{byte(i)}, size))
		assert.Must(b.qp.PostRecv([]hw.RecvWR{{ID: uint64(i), SGL: []hw.SGE{b.mr.SGE(i*size, size)}}}))(t)
		assert.Must(a.qp.PostSend([]hw.SendWR{{Op: hw.OpSendImm, Imm: uint32(i), SGL: []hw.SGE{sge}}}))(t)
	}
	n.runFor(10 * time.Millisecond)

	arrived := 0
	for batch := b.poll(t); len(batch) > 0; batch = b.poll(t) {
		for _, c := range batch {
			assert.OK(t, c.Err())
			assert.Equal(t, "receive", c.ID, uint64(arrived))
			assert.Equal(t, "data", b.mr.SGE(arrived*size, int(c.Len)).Buf, bytes.Repeat([]byte{byte(c.Imm)}, size))
			arrived++
		}
	}
	if arrived == 0 || arrived == messages {
		t.Errorf("%d of %d messages arrived, expected some lost and some not", arrived, messages)
	}
}

func TestWindowBacksOffOnCongestion(t *testing.T) {
	countSent := func(mark float64) uint64 {
		n := newSimNet(1)
		n.mark = mark
		a, b := n.newQPPair(t, hw.RC, 1<<20, nil)
		assert.Must(a.qp.PostSend([]hw.SendWR{{Op: hw.OpWrite, SGL: []hw.SGE{a.mr.SGE(0, 1<<20)}, Remote: b.mr.Remote()}}))(t)
		n.runFor(2 * time.Millisecond)
		assert.Equal(t, "retransmits", a.counters(t).Retransmits, 0)
		return a.counters(t).PacketsSent
	}
	if uncongested, congested := countSent(0), countSent(1); congested > uncongested/4 {
		t.Errorf("sent %d packets through congestion, and %d without", congested, uncongested)
	}
}
