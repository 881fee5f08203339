//go:build verbs && cgo

package verbs_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/verbs"
	"github.com/dpeng/dpeng/internal/madtransport"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

const (
	loadDepth = 16
	loadSize  = 3 * 4096
)

// A load sends numbered messages between Go heap buffers, over a QP that is connected to
// itself. It checks that each request completes once and in order, and verifies each received
// message.
type load struct {
	t                 *testing.T
	dev               hw.Device
	cq                hw.CQ
	qp                hw.QP
	mr                hw.MR
	posted, completed [2]uint64 // counts of receives and sends
	failed            int
}

func newLoad(t *testing.T, name string) *load {
	t.Helper()
	l := &load{t: t, dev: assert.Must(verbs.Open(verbs.Config{Name: name, Direct: *direct}))(t)}
	t.Cleanup(func() { assert.OK(t, l.dev.Close()) })
	pd := assert.Must(l.dev.NewPD())(t)
	l.cq = assert.Must(l.dev.NewCQ(2 * loadDepth))(t)
	l.qp = assert.Must(pd.NewQP(hw.QPConfig{SendCQ: l.cq, SendDepth: loadDepth, RecvDepth: loadDepth}))(t)
	l.mr = assert.Must(pd.Register(make([]byte, 2*loadDepth*loadSize), hw.LocalWrite))(t)
	self := assert.Must(hw.NewEndpoint(l.dev, l.qp, 1, hw.AnyGID))(t)
	assert.OK(t, hw.Connect(l.qp, hw.NewQPAttr(self, self)))
	return l
}

func (l *load) slot(queue int, id uint64) hw.SGE {
	return l.mr.SGE((queue*loadDepth+int(id%loadDepth))*loadSize, loadSize)
}

func buildMessage(id uint64) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(nil, id), loadSize/8)
}

// fillQueues posts until both queues are full.
func (l *load) fillQueues() error {
	for id := l.posted[0]; id < l.completed[0]+loadDepth; id++ {
		if _, err := l.qp.PostRecv([]hw.RecvWR{{ID: id, SGL: []hw.SGE{l.slot(0, id)}}}); err != nil {
			return err
		}
		l.posted[0]++
	}
	for id := l.posted[1]; id < l.completed[1]+loadDepth; id++ {
		copy(l.slot(1, id).Buf, buildMessage(id))
		if _, err := l.qp.PostSend([]hw.SendWR{{ID: id, SGL: []hw.SGE{l.slot(1, id)}}}); err != nil {
			return err
		}
		l.posted[1]++
	}
	return nil
}

// poll consumes at most 4 completions, so that requests are always outstanding.
func (l *load) poll() {
	var actual [4]hw.Completion
	for _, c := range actual[:assert.Must(l.cq.Poll(actual[:]))(l.t)] {
		queue := 1
		if c.Op.IsRecv() {
			queue = 0
		}
		assert.Equal(l.t, "the completed request's ID", c.ID, l.completed[queue])
		l.completed[queue]++
		if c.Status != hw.Success {
			l.failed++
		} else if queue == 0 && !bytes.Equal(l.slot(0, c.ID).Buf, buildMessage(c.ID)) {
			l.t.Fatalf("message %d is corrupt", c.ID)
		}
	}
}

// runFor runs the load until n more messages have arrived.
func (l *load) runFor(n uint64) {
	targetCount := l.completed[0] + n
	l.runUntil("messages", func() bool { return l.completed[0] >= targetCount })
}

func (l *load) runUntil(what string, done func() bool) {
	assert.WaitUntil(l.t, what, func() bool {
		assert.OK(l.t, l.fillQueues())
		l.poll()
		return done()
	})
	assert.Equal(l.t, "failed requests", l.failed, 0)
}

func TestChildProcessesUnderLoad(t *testing.T) {
	hwtest.CheckLeaks(t)
	l := newLoad(t, findDevice(t).Name)
	assert.Must(l.dev.(madtransport.Device).RegisterMAD(1, mad.Filter{Class: 0x09, ClassVersion: 1}, func(*mad.MAD, mad.Address) {}))(t)
	for round := range 6 {
		cmd := exec.Command("ls", "-l", "/proc/self/fd")
		if round%2 == 1 && syscall.Getuid() == 0 { // Go then does a full fork, with copy-on-write pages.
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
		}
		exited := make(chan error, 1)
		go func() {
			out, err := cmd.Output()
			if strings.Contains(string(out), "infiniband") {
				err = errors.Join(err, fmt.Errorf("the child has inherited descriptors:\n%s", out))
			}
			exited <- err
		}()
		l.runUntil("the child", func() bool { return len(exited) > 0 })
		assert.OK(t, <-exited)
		l.runFor(2 * loadDepth)
	}
}

func TestPacketCountersIncrease(t *testing.T) {
	l := newLoad(t, findDevice(t).Name)
	l.runFor(loadDepth)
	if c := assert.Must(l.dev.Counters(1))(t); l.dev.Info().Software && min(c.PacketsSent, c.PacketsReceived) < loadDepth {
		t.Errorf("the counters are %+v, expected at least %d packets each way", c, loadDepth) // An adapter need not count loopback packets.
	}
}
