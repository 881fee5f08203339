package hwtest

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

var (
	sendOps       = []hw.Opcode{hw.OpSend, hw.OpSendImm, hw.OpSendInvalidate}
	writeOps      = []hw.Opcode{hw.OpWrite, hw.OpWriteImm}
	atomicOps     = []hw.Opcode{hw.OpCompareSwap, hw.OpFetchAdd}
	readAtomicOps = slices.Concat([]hw.Opcode{hw.OpRead}, atomicOps)
	remoteOps     = slices.Concat(writeOps, readAtomicOps)
	sendWriteOps  = slices.Concat(sendOps, writeOps)
	dataOps       = slices.Concat(sendWriteOps, []hw.Opcode{hw.OpRead})
	allOps        = slices.Concat(sendWriteOps, readAtomicOps)

	// opsByType does not use hw.QPType.Supports, because the devices under test do.
	opsByType = map[hw.QPType][]hw.Opcode{
		hw.RC: allOps,
		hw.UC: {hw.OpSend, hw.OpSendImm, hw.OpWrite, hw.OpWriteImm},
		hw.UD: {hw.OpSend, hw.OpSendImm},
	}
	opCaps = map[hw.Opcode]hw.Caps{
		hw.OpSendInvalidate: hw.CapInvalidate,
		hw.OpCompareSwap:    hw.CapAtomic,
		hw.OpFetchAdd:       hw.CapAtomic,
	}
)

// eachOp calls fn for each of ops on each QP type that supports it.
func eachOp(ops []hw.Opcode, fn func(name string, typ hw.QPType, op hw.Opcode)) {
	for _, typ := range qpTypes {
		for _, op := range ops {
			if slices.Contains(opsByType[typ], op) {
				fn(typ.String()+"/"+op.String(), typ, op)
			}
		}
	}
}

func consumesRecv(op hw.Opcode) bool { return op.IsSend() || op == hw.OpWriteImm }

// A transfer describes one request and, if it consumes one, its receive.
type transfer struct {
	op    hw.Opcode
	flags hw.SendFlags
	local []extent
	// remote is the receive's scatter list for a send, and otherwise one extent. On UD, the
	// GRH area immediately precedes the first extent.
	remote []extent

	mismatch bool // the compare value of a compare-swap differs from the target
	noEffect bool // the request is expected to transfer no data
}

// newTransfer returns a transfer of n bytes at offset off in both endpoints' first regions.
// For an atomic, n is ignored and the length is 8.
func newTransfer(op hw.Opcode, off, n int) transfer {
	if op.IsAtomic() {
		n = 8
	}
	return transfer{op: op, local: singleExtent(off, n), remote: singleExtent(off, n)}
}

// inRegion returns t with its first extents in region mem[i] of both endpoints.
func (t transfer) inRegion(i int) transfer {
	t.local, t.remote = slices.Clone(t.local), slices.Clone(t.remote)
	t.local[0].regionIndex, t.remote[0].regionIndex = i, i
	return t
}

func (t transfer) withFlags(flags hw.SendFlags) transfer {
	t.flags |= flags
	return t
}

func (t transfer) withoutEffect() transfer {
	t.noEffect = true
	return t
}

func emptySends(n int) []transfer { return slices.Repeat([]transfer{{op: hw.OpSend}}, n) }

// A batch holds the work requests of some transfers, and their expected completions. A test
// may modify either before posting.
type batch struct {
	*conn
	sends         []hw.SendWR
	recvs         []hw.RecvWR
	expectedSends []hw.Completion
	expectedRecvs []hw.Completion
	grhs          []extent
}

// newBatch fills the transfers' extents with new random data, applies the transfers to the
// model, and returns their work requests.
func (c *conn) newBatch(ts ...transfer) *batch {
	for _, t := range ts {
		c.requireCaps(opCaps[t.op])
		c.a.randomize(t.local)
		c.b.randomize(t.remote)
	}
	p := &batch{conn: c}
	for _, t := range ts {
		p.add(t)
	}
	return p
}

func (p *batch) add(t transfer) {
	p.lastID++
	wr := hw.SendWR{
		ID: p.lastID | 1<<63, Op: t.op, Flags: t.flags, SGL: p.a.sgl(t.local), Dest: p.a.dest,
		Imm: p.rand.Uint32(), Operand: p.rand.Uint64(),
	}
	if t.flags&hw.Inline != 0 {
		for i, x := range t.local {
			wr.SGL[i] = hw.SGE{Buf: bytes.Clone(p.a.modelOf(x))}
		}
	}
	switch {
	case t.op == hw.OpSendInvalidate:
		wr.Remote.RKey = p.b.newRegion(revocable, 0).Remote().RKey
	case !t.op.IsSend():
		wr.Remote = p.b.remote(t.remote[0])
	}
	if !t.noEffect {
		p.applyToModel(t, &wr)
	}
	p.sends = append(p.sends, wr)
	if t.flags&hw.Unsignaled == 0 {
		p.expectedSends = append(p.expectedSends, hw.Completion{ID: wr.ID, QPN: p.a.qp.Num(), Op: t.op, Len: uint32(totalLength(t.local))})
	}
	if consumesRecv(t.op) {
		p.addRecv(t, &wr)
	}
}

// applyToModel executes t on the model, as an HCA would on memory.
func (p *batch) applyToModel(t transfer, wr *hw.SendWR) {
	if !t.op.IsReadOrAtomic() {
		p.b.scatter(t.remote, p.a.gather(t.local))
		return
	}
	target := p.b.modelOf(t.remote[0])
	p.a.scatter(t.local, target)
	switch {
	case t.op == hw.OpFetchAdd:
		binary.NativeEndian.PutUint64(target, binary.NativeEndian.Uint64(target)+wr.Operand)
	case t.op == hw.OpCompareSwap && t.mismatch:
		wr.Compare = binary.NativeEndian.Uint64(target) ^ 1<<p.rand.IntN(64)
	case t.op == hw.OpCompareSwap:
		wr.Compare = binary.NativeEndian.Uint64(target)
		binary.NativeEndian.PutUint64(target, wr.Operand)
	}
}

func (p *batch) addRecv(t transfer, wr *hw.SendWR) {
	list := t.remote
	expected := hw.Completion{ID: p.lastID, QPN: p.b.qp.Num(), Op: hw.OpRecv, Len: uint32(totalLength(t.local))}
	switch t.op {
	case hw.OpSendImm:
		expected.Flags, expected.Imm = hw.HasImm, wr.Imm
	case hw.OpWriteImm:
		expected.Op, expected.Flags, expected.Imm = hw.OpRecvWriteImm, hw.HasImm, wr.Imm
		list = nil
	case hw.OpSendInvalidate:
		expected.Flags, expected.Imm = hw.Invalidated, uint32(wr.Remote.RKey)
	default:
	}
	if p.typ() == hw.UD {
		list = p.withGRHArea(list)
		_, path := wr.Dest.AH.Query()
		expected.Len += hw.GRHSize
		expected.SrcQPN, expected.SLID, expected.SL = p.a.qp.Num(), p.a.port.LID, path.SL
		if path.Global {
			expected.Flags |= hw.HasGRH
		}
	}
	p.recvs = append(p.recvs, hw.RecvWR{ID: expected.ID, SGL: p.b.sgl(list)})
	p.expectedRecvs = append(p.expectedRecvs, expected)
}

func (p *batch) withGRHArea(list []extent) []extent {
	if len(p.b.mem) == 0 {
		p.b.replaceRegions(defaultLayout.b, 0)
	}
	if list = slices.Clone(list); len(list) == 0 {
		list = singleExtent(0, 0)
	}
	first := &list[0]
	first.off -= hw.GRHSize
	first.n += hw.GRHSize
	p.grhs = append(p.grhs, extent{first.regionIndex, first.off, hw.GRHSize})
	return list
}

func (p *batch) postRecvs() {
	p.Helper()
	p.b.postRecv(p.recvs...)
}

// postSends posts the requests, and then immediately overwrites everything that PostSend must
// have copied.
func (p *batch) postSends() {
	p.Helper()
	wrs := slices.Clone(p.sends)
	p.a.postSend(wrs...)
	for _, wr := range wrs {
		if wr.Flags&hw.Inline != 0 {
			for _, sge := range wr.SGL {
				clear(sge.Buf)
			}
		}
		clear(wr.SGL)
	}
	clear(wrs)
}

// check verifies the completions and the memory of both endpoints.
func (p *batch) check() {
	p.Helper()
	p.b.expectRecvs(p.expectedRecvs...)
	p.b.syncModel(p.grhs)
	if n := len(p.expectedRecvs); n > 0 && p.expectedRecvs[n-1].Status == hw.Success && consumesRecv(p.sends[len(p.sends)-1].Op) {
		p.b.verify() // A receive completion implies that all earlier requests have executed.
	}
	p.a.expectSends(p.expectedSends...)
	p.verify()
}

func (p *batch) run() {
	p.Helper()
	p.postRecvs()
	p.postSends()
	p.check()
}

func (c *conn) verify() {
	c.Helper()
	c.a.verify()
	c.b.verify()
}

// run posts the transfers as one batch, and verifies their completions and data.
func (c *conn) run(ts ...transfer) {
	c.Helper()
	if last := ts[len(ts)-1]; last.flags&hw.Unsignaled != 0 || c.typ() == hw.UC && last.op == hw.OpWrite {
		ts = slices.Concat(ts, emptySends(1)) // The extra send's completions show that the last transfer has executed.
	}
	c.newBatch(ts...).run()
}
