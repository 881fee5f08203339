package soft_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// registerTruncated registers a two-page file mapping, and truncates the file to one page.
func (e *simQP) registerTruncated(t *testing.T) hw.MR {
	t.Helper()
	pageSize := os.Getpagesize()
	file := assert.Must(os.Create(filepath.Join(t.TempDir(), "mapped")))(t)
	assert.OK(t, file.Truncate(int64(2*pageSize)))
	memory := assert.Must(unix.Mmap(int(file.Fd()), 0, 2*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	t.Cleanup(func() { assert.OK(t, unix.Munmap(memory)) })
	mr := assert.Must(e.pd.Register(memory, hw.FullAccess))(t)
	assert.OK(t, errors.Join(file.Truncate(int64(pageSize)), file.Close()))
	return mr
}

// faultingRange returns a range of a registerTruncated region that op cannot access. Except
// for an atomic's, it starts with valid bytes and faults in the middle of a packet.
func faultingRange(typ hw.QPType, op hw.Opcode) (offset, length int) {
	switch pageSize := os.Getpagesize(); {
	case op.IsAtomic():
		return pageSize, 8
	case typ == hw.UD:
		return pageSize - 100, 200
	default:
		return pageSize - simMTU - 100, 3 * simMTU
	}
}

func forEachOperation(t *testing.T, test func(t *testing.T, typ hw.QPType, op hw.Opcode)) {
	for _, typ := range []hw.QPType{hw.RC, hw.UC, hw.UD} {
		for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpWriteImm, hw.OpRead, hw.OpFetchAdd} {
			if typ.Supports(op) {
				t.Run(fmt.Sprint(typ, " ", op), func(t *testing.T) { test(t, typ, op) })
			}
		}
	}
}

// destOf returns the destination of a UD send from e to peer, or nil for a connected QP.
func (e *simQP) destOf(t *testing.T, peer *simQP) *hw.Dest {
	t.Helper()
	if e.qp.Config().Type != hw.UD {
		return nil
	}
	return &hw.Dest{AH: assert.Must(e.pd.NewAH(1, e.endpoint.PathTo(peer.endpoint)))(t), QPN: peer.qp.Num(), QKey: hw.DefaultQKey}
}

func statusesOf(completions []hw.Completion) (statuses []hw.Status) {
	for _, c := range completions {
		statuses = append(statuses, c.Status)
	}
	return statuses
}

func TestLocalMemoryFaultFailsOnlyItsRequest(t *testing.T) {
	forEachOperation(t, func(t *testing.T, typ hw.QPType, op hw.Opcode) {
		n := newSimNet(1)
		a, b := n.newQPPair(t, typ, 4*simMTU, nil)
		a.record = true
		for range 2 {
			assert.Must(b.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{b.mr.SGE(0, 4*simMTU)}}}))(t)
		}
		valid := hw.SendWR{SGL: []hw.SGE{a.mr.SGE(0, 8)}, Dest: a.destOf(t, b)}
		faulting := hw.SendWR{Op: op, SGL: []hw.SGE{a.registerTruncated(t).SGE(faultingRange(typ, op))}, Remote: b.mr.Remote(), Dest: valid.Dest}
		assert.Must(a.qp.PostSend([]hw.SendWR{valid, faulting, valid}))(t)
		n.runFor(10 * time.Millisecond)

		assert.Equal(t, "statuses", statusesOf(a.poll(t)), []hw.Status{hw.Success, hw.LocalProtectionError, hw.Flushed})
		assert.Error(t, a.qp.Err(), hw.LocalProtectionError, "memory faulted")
		if !op.IsReadOrAtomic() {
			expected := map[bool]int{true: 1, false: 2}[typ == hw.UD]
			assert.Equal(t, "packets, which exclude the one that faulted", len(a.sent), expected)
		}
		assert.OK(t, b.qp.Err())
	})
}

func TestRemoteMemoryFaultFailsOnlyItsRequest(t *testing.T) {
	forEachOperation(t, func(t *testing.T, typ hw.QPType, op hw.Opcode) {
		n := newSimNet(1)
		a, b := n.newQPPair(t, typ, 4*simMTU, nil)
		mr := b.registerTruncated(t)
		offset, length := faultingRange(typ, op)
		assert.Must(b.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{mr.SGE(offset, length+hw.GRHSize)}}}))(t)
		wr := hw.SendWR{Op: op, SGL: []hw.SGE{a.mr.SGE(0, length)}, Remote: mr.Remote().Add(offset), Dest: a.destOf(t, b)}
		assert.Must(a.qp.PostSend([]hw.SendWR{wr}))(t)
		n.runFor(10 * time.Millisecond)

		switch {
		case typ == hw.RC:
			assert.Error(t, a.qp.Err(), map[bool]hw.Status{true: hw.RemoteOperationError, false: hw.RemoteAccessError}[op.IsSend()], "memory faulted")
			assert.Contains(t, fmt.Sprint(b.qp.Err()), "memory faulted")
		case op.IsSend():
			assert.Equal(t, "statuses", statusesOf(b.poll(t)), []hw.Status{hw.LocalProtectionError})
		default:
			assert.Equal(t, "rejected requests", b.counters(t).Refused, 1)
		}
		if typ != hw.RC {
			assert.OK(t, errors.Join(a.qp.Err(), b.qp.Err()))
		}
	})
}
