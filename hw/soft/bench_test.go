package soft_test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
)

type benchEndpoint struct {
	dev      hw.Device
	pd       hw.PD
	cq       hw.CQ
	qp       hw.QP
	mr       hw.MR
	endpoint hw.Endpoint
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newBenchEndpoint(b *testing.B, format string, typ hw.QPType, size int) *benchEndpoint {
	cfg := soft.Config{Name: fmt.Sprint("shm:bench", os.Getpid()), Format: must(soft.FormatNamed(format))}
	e := &benchEndpoint{dev: must(soft.Open(cfg))}
	b.Cleanup(func() { must(0, e.dev.Close()) })
	e.pd = must(e.dev.NewPD())
	e.cq = must(e.dev.NewCQ(1024))
	e.qp = must(e.pd.NewQP(hw.QPConfig{Type: typ, SendCQ: e.cq}))
	e.mr = must(e.pd.Alloc(hw.GRHSize+size, hw.FullAccess))
	e.endpoint = must(hw.NewEndpoint(e.dev, e.qp, 1, 0))
	return e
}

// A workload repeatedly posts a list of identical requests.
type workload struct {
	typ        hw.QPType
	op         hw.Opcode
	size, list int
	flags      hw.SendFlags
	header     []byte // the first bytes of the payload
}

func (l workload) String() string {
	op := l.op.String()
	if l.flags&hw.Inline != 0 {
		op += "-inline"
	}
	return fmt.Sprintf("%v-%s/%dx%d", l.typ, op, l.size, l.list)
}

// run drives both sides on one goroutine. No cache line moves between cores, so the result
// reflects the instructions per message.
func (l workload) run(b *testing.B, format string) {
	from, to := newBenchEndpoint(b, format, l.typ, l.size), newBenchEndpoint(b, format, l.typ, l.size)
	attr := hw.NewQPAttr(from.endpoint, to.endpoint)
	must(0, hw.Connect(from.qp, attr))
	must(0, hw.Connect(to.qp, hw.NewQPAttr(to.endpoint, from.endpoint)))
	copy(from.mr.Bytes(), l.header)
	sends := slices.Repeat([]hw.SendWR{{
		Op: l.op, Flags: l.flags | hw.Unsignaled, SGL: []hw.SGE{from.mr.SGE(0, l.size)}, Remote: to.mr.Remote(),
		Dest: &hw.Dest{AH: must(from.pd.NewAH(1, attr.Path)), QPN: attr.DestQPN, QKey: attr.QKey},
	}}, l.list)
	sends[l.list-1].Flags = l.flags
	recvs := slices.Repeat([]hw.RecvWR{{SGL: []hw.SGE{to.mr.SGE(0, hw.GRHSize+l.size)}}}, l.list)
	must(to.qp.PostRecv(recvs))
	sent, received := make([]hw.Completion, 1), make([]hw.Completion, l.list)

	b.ReportAllocs()
	b.ResetTimer()
	for n := 0; n < b.N; n += l.list {
		must(from.qp.PostSend(sends))
		pendingRecvCount := 0
		if l.op != hw.OpWrite {
			pendingRecvCount = l.list
		}
		for completionCount := 0; completionCount == 0 || pendingRecvCount > 0; completionCount += must(from.cq.Poll(sent)) {
			pendingRecvCount -= must(to.qp.PostRecv(recvs[:must(to.cq.Poll(received))]))
		}
		must(0, sent[0].Err())
	}
	if l.header != nil && !received[0].CsumOK() {
		b.Fatal("the checksums were not verified")
	}
}

func BenchmarkOneCore(b *testing.B) {
	for _, l := range []workload{
		{op: hw.OpSend, size: 64, list: 1},
		{op: hw.OpSend, size: 64, list: 32},
		{op: hw.OpSend, size: 4096, list: 32},
		{op: hw.OpSend, size: 32, list: 1, flags: hw.Inline},
		{op: hw.OpSend, size: 32, list: 32, flags: hw.Inline},
		{op: hw.OpSendImm, size: 64, list: 32},
		{op: hw.OpWriteImm, size: 4096, list: 32},
		{op: hw.OpWrite, size: 64, list: 1},
		{op: hw.OpWrite, size: 64, list: 32},
		{op: hw.OpWrite, size: 4096, list: 32},
		{op: hw.OpSend, size: 64, list: 32, typ: hw.UD},
	} {
		for _, format := range soft.Formats() {
			b.Run(fmt.Sprintf("%v/format=%s", l, format), func(b *testing.B) { l.run(b, format) })
		}
	}
}

// BenchmarkOffload sends 2 KiB datagrams: zeros, which the HCA does not checksum, and a TCP
// segment, whose checksums it fills in and verifies.
func BenchmarkOffload(b *testing.B) {
	zeros := workload{typ: hw.UD, op: hw.OpSend, size: 2048, list: 32}
	tcp := zeros
	tcp.flags, tcp.header = hw.FillIPCsum|hw.FillL4Csum, []byte{0: 0x08, 4: 0x45, 6: 2044 >> 8, 7: 2044 & 0xff, 13: 6}
	for _, format := range soft.Formats() {
		b.Run(format+"/offload=off", func(b *testing.B) { zeros.run(b, format) })
		b.Run(format+"/offload=on", func(b *testing.B) { tcp.run(b, format) })
	}
}
