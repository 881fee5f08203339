// Package integration_test checks that the software HCA acts on the bytes of each ring
// format, and compares the resulting packets with tshark's and gopacket's decoding.
package integration_test

import (
	"bytes"
	"crypto/rand"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const bufferSize = 4096

// An endpoint is a device with one QP, and the frames captured on its port.
type endpoint struct {
	hw.Device
	t      *testing.T
	pd     hw.PD
	cq     hw.CQ
	qp     hw.QP
	mr     hw.MR // a send buffer followed by a receive buffer
	self   hw.Endpoint
	peer   *endpoint
	dest   *hw.Dest
	frames chan []byte // the first 16 frames
}

// newFabricName returns the name of a new shm fabric.
func newFabricName() string { return "shm:test-" + rand.Text()[:12] }

// openEndpoint opens a device in the network namespace of host, or in the test's own if host is nil.
func openEndpoint(t *testing.T, host *netlab.Host, name string, f format.Format) *endpoint {
	t.Helper()
	e := &endpoint{t: t, frames: make(chan []byte, 16)}
	cfg := soft.Config{Name: name, Format: f, Capture: func(_ hw.LinkLayer, frame []byte) {
		select {
		case e.frames <- bytes.Clone(frame):
		default:
		}
	}}
	if open := func() { e.Device = assert.Must(soft.Open(cfg))(t) }; host == nil {
		open()
	} else {
		host.Do(open)
	}
	t.Cleanup(func() { assert.OK(t, e.Close()) })
	e.pd, e.cq = assert.Must(e.NewPD())(t), assert.Must(e.NewCQ(4))(t)
	e.mr = assert.Must(e.pd.Alloc(2*bufferSize, hw.LocalWrite))(t)
	return e
}

// connectEndpoints creates a QP of type typ on a and on b, and connects them.
func connectEndpoints(typ hw.QPType, a, b *endpoint) {
	t := a.t
	t.Helper()
	a.peer, b.peer = b, a
	for _, e := range []*endpoint{a, b} {
		e.qp = assert.Must(e.pd.NewQP(hw.QPConfig{Type: typ, SendCQ: e.cq, Inline: 256}))(t)
		e.self = assert.Must(hw.NewEndpoint(e, e.qp, 1, 0))(t)
	}
	for _, e := range []*endpoint{a, b} {
		attr := hw.NewQPAttr(e.self, e.peer.self)
		assert.OK(t, hw.Connect(e.qp, attr))
		e.dest = &hw.Dest{AH: assert.Must(e.pd.NewAH(1, attr.Path))(t), QPN: attr.DestQPN, QKey: attr.QKey}
		if typ == hw.GSI {
			e.dest.QPN, e.dest.QKey = hw.GSIQPN, hw.GSIQKey
		}
	}
}

// openPair returns two connected endpoints on devices with the same name.
func openPair(t *testing.T, name string, typ hw.QPType, local, remote format.Format) (a, b *endpoint) {
	t.Helper()
	a, b = openEndpoint(t, nil, name, local), openEndpoint(t, nil, name, remote)
	connectEndpoints(typ, a, b)
	return a, b
}

// postSend posts payload as a list of two SGEs.
func (e *endpoint) postSend(payload []byte, flags hw.SendFlags) error {
	half := copy(e.mr.Bytes(), payload) / 2
	sgl := []hw.SGE{e.mr.SGE(0, half), e.mr.SGE(half, len(payload)-half)}
	return assert.Err(e.qp.PostSend([]hw.SendWR{{Flags: flags, SGL: sgl, Dest: e.dest}}))
}

// waitForCompletion drives both devices until e has a completion, which must be successful.
func (e *endpoint) waitForCompletion() hw.Completion {
	e.t.Helper()
	var c [1]hw.Completion
	assert.WaitUntil(e.t, "a completion", func() bool {
		e.NextEvent()
		e.peer.NextEvent()
		return assert.Must(e.cq.Poll(c[:]))(e.t) == 1
	})
	assert.OK(e.t, c[0].Err())
	return c[0]
}

// transfer sends payload, and returns the peer's completion and the received bytes.
func (e *endpoint) transfer(payload []byte, flags hw.SendFlags) (hw.Completion, []byte) {
	e.t.Helper()
	assert.Must(e.peer.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{e.peer.mr.SGE(bufferSize, bufferSize)}}}))(e.t)
	assert.OK(e.t, e.postSend(payload, flags))
	e.waitForCompletion()
	assert.Equal(e.t, "send buffer is unmodified", bytes.HasPrefix(e.mr.Bytes(), payload), true)
	c := e.peer.waitForCompletion()
	actual := e.peer.mr.Bytes()[bufferSize:][:c.Len]
	if e.qp.Config().Type.IsDatagram() {
		actual = actual[hw.GRHSize:]
	}
	return c, actual
}

// forEachFormat runs a subtest for each ring format.
func forEachFormat(t *testing.T, test func(*testing.T, format.Format)) {
	for _, name := range soft.Formats() {
		t.Run(name, func(t *testing.T) { test(t, assert.Must(soft.FormatNamed(name))(t)) })
	}
}

type commander interface {
	format.Format
	format.Commander
}

// An interceptedFormat passes each firmware command to intercept, which may modify or reject it.
type interceptedFormat struct {
	commander
	intercept func(format.Command, format.Firmware) error
}

func (f interceptedFormat) NewFirmware(device format.Admin) format.Firmware {
	firmware := f.commander.NewFirmware(device)
	return func(c format.Command) error { return f.intercept(c, firmware) }
}
