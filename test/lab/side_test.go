//go:build lab

package lab_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab/node"
)

// A side is an RC QP with one region, on the software HCA or on the kernel's device.
type side interface {
	address() (hw.Endpoint, hw.Remote)
	Connect(hw.QPAttr)
	post(r request, region hw.Remote)
	PostRecv(off, size int)
	WaitForCompletion() hw.Completion
	memory() []byte
	rnrNAKs() uint64 // sent so far
}

// A softSide is a side on the software HCA.
type softSide struct{ *node.Node }

func (s softSide) address() (hw.Endpoint, hw.Remote) { return s.Self, s.MR.Remote() }
func (s softSide) memory() []byte                    { return s.MR.Bytes() }
func (s softSide) rnrNAKs() uint64                   { return s.Counters().RNRNAKs }

func (s softSide) post(r request, region hw.Remote) {
	s.Post(hw.SendWR{
		Op: r.op, SGL: []hw.SGE{s.MR.SGE(r.local, r.size)}, Remote: region.Add(r.remote),
		Imm: r.imm, Operand: r.operand, Compare: r.compare,
	})
}

// The enum values of libibverbs. Its access flags have the same values as hw.Access.
var (
	verbsOps = map[hw.Opcode]int{
		hw.OpWrite: 0, hw.OpWriteImm: 1, hw.OpSend: 2, hw.OpSendImm: 3, hw.OpRead: 4, hw.OpCompareSwap: 5, hw.OpFetchAdd: 6,
	}
	verbsCompletions = map[int]hw.Opcode{
		0: hw.OpSend, 1: hw.OpWrite, 2: hw.OpRead, 3: hw.OpCompareSwap, 4: hw.OpFetchAdd, 128: hw.OpRecv, 129: hw.OpRecvWriteImm,
	}
	verbsStatuses = map[int]hw.Status{0: hw.Success, 10: hw.RemoteAccessError, 13: hw.RNRRetryExceeded}
)

// A kernelSide is a connection to testdata/peer.c.
type kernelSide struct {
	t       *testing.T
	guest   *guest
	conn    net.Conn
	replies *bufio.Reader
	size    int
	self    hw.Endpoint
	region  hw.Remote
}

// startPeer builds testdata/peer.c and starts it in the guest.
func startPeer(t *testing.T, g *guest) (port uint16) {
	t.Helper()
	assert.SkipUnless(t, "gcc and libibverbs-dev", assert.Err(exec.LookPath("gcc")) == nil && fileExists("/usr/include/infiniband/verbs.h"))
	gcc := exec.Command("gcc", "-Wall", "-Werror", "-o", filepath.Join(g.sharedDirectory, "peer"), "-xc", "-", "-libverbs")
	// Reading the source here makes it an input of go test's result cache.
	gcc.Stdin, gcc.Stderr = bytes.NewReader(assert.Must(os.ReadFile("testdata/peer.c"))(t)), t.Output()
	assert.OK(t, gcc.Run())
	port = g.newPort()
	g.startJob(t, fmt.Sprintln("./peer", port, ipv4.gidIndex, ipv6.gidIndex))
	return port
}

func openKernelSide(t *testing.T, g *guest, port uint16, cfg node.Config) *kernelSide {
	t.Helper()
	k := &kernelSide{t: t, guest: g, conn: g.dial(t, port), size: len(cfg.Memory)}
	k.replies = bufio.NewReader(k.conn)
	k.self = hw.Endpoint{GID: cfg.Addr.As16(), Reads: 16}
	k.write("open", k.size, int(cfg.Access))
	assert.Must(k.conn.Write(cfg.Memory))(t)
	k.read(&k.self.QPN, &k.self.MTU, &k.region.Addr, &k.region.RKey)
	return k
}

func (k *kernelSide) write(words ...any) {
	k.t.Helper()
	assert.Must(fmt.Fprintln(k.conn, words...))(k.t)
}

func (k *kernelSide) read(values ...any) {
	k.t.Helper()
	assert.Must(fmt.Sscan(assert.Must(k.replies.ReadString('\n'))(k.t), values...))(k.t)
}

func (k *kernelSide) address() (hw.Endpoint, hw.Remote) { return k.self, k.region }

func (k *kernelSide) Connect(a hw.QPAttr) {
	k.write("connect", a.Path.DGID, a.DestQPN, a.RecvPSN, a.SendPSN, a.InitiatorDepth, a.RNRRetries)
	k.read()
}

func (k *kernelSide) post(r request, region hw.Remote) {
	compareAdd, swap := r.operand, uint64(0)
	if r.op == hw.OpCompareSwap {
		compareAdd, swap = r.compare, r.operand
	}
	k.write("post", verbsOps[r.op], r.local, r.size, region.Add(r.remote).Addr, region.RKey, r.imm, compareAdd, swap)
	k.read()
}

func (k *kernelSide) PostRecv(off, size int) {
	k.write("recv", off, size)
	k.read()
}

func (k *kernelSide) WaitForCompletion() (c hw.Completion) {
	k.t.Helper()
	var status, op int
	k.write("next")
	k.read(&status, &op, &c.Len, &c.Imm)
	var known bool
	if c.Status, known = verbsStatuses[status]; !known {
		k.t.Fatalf("the kernel reports ibv_wc_status %d", status)
	}
	c.Op = verbsCompletions[op]
	return c
}

func (k *kernelSide) memory() []byte {
	memory := make([]byte, k.size)
	k.write("dump")
	assert.Must(io.ReadFull(k.replies, memory))(k.t)
	k.read()
	return memory
}

func (k *kernelSide) rnrNAKs() (n uint64) {
	text := k.guest.startJob(k.t, "echo $(</sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err)")()
	assert.Must(fmt.Sscan(text, &n))(k.t)
	return n
}
