package porttest

import (
	"bytes"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	// Depth is the depth of a QP's send queue and of its receive queue.
	Depth    = 256
	slotSize = hw.GRHSize + wire.MaxPayloadSize
)

// A QP is a queue pair with its CQs and its buffers.
type QP struct {
	hw.QP
	Endpoint hw.Endpoint

	dev            *Device
	sendCQ, recvCQ hw.CQ
	mr             hw.MR // a slot for each receive, then one for each send
}

// NewQP returns a QP in RESET.
func (d *Device) NewQP(typ hw.QPType, port int) *QP {
	d.tb.Helper()
	q := &QP{dev: d, sendCQ: assert.Must(d.NewCQ(Depth))(d.tb), recvCQ: assert.Must(d.NewCQ(Depth))(d.tb)}
	size := hw.QPSize{SendDepth: Depth, RecvDepth: Depth}
	q.QP = assert.Must(d.PD.NewQP(hw.QPConfig{Type: typ, SendCQ: q.sendCQ, RecvCQ: q.recvCQ, QPSize: size}))(d.tb)
	q.mr = assert.Must(d.PD.Alloc(2*Depth*slotSize, hw.LocalWrite|hw.RemoteRead))(d.tb)
	q.Endpoint = assert.Must(hw.NewEndpoint(d, q, port, 0))(d.tb)
	return q
}

// Start moves the QP to RTS, and posts its receives.
func (q *QP) Start(attr hw.QPAttr) *QP {
	q.dev.tb.Helper()
	assert.OK(q.dev.tb, hw.Connect(q, attr))
	for i := range Depth {
		q.postRecv(i)
	}
	return q
}

// AttrFor returns the default attributes for a connection to peer.
func (q *QP) AttrFor(peer *QP) hw.QPAttr { return hw.NewQPAttr(q.Endpoint, peer.Endpoint) }

// NewUD returns a started UD QP on port 1.
func (d *Device) NewUD() *QP {
	d.tb.Helper()
	q := d.NewQP(hw.UD, 1)
	return q.Start(q.AttrFor(q))
}

func (q *QP) postRecv(i int) {
	assert.Must(q.PostRecv([]hw.RecvWR{{ID: uint64(i), SGL: []hw.SGE{q.mr.SGE(i*slotSize, slotSize)}}}))(q.dev.tb)
}

// DestForPath returns the UD destination with path and qpn.
func (q *QP) DestForPath(path hw.Path, qpn hw.QPN) *hw.Dest {
	q.dev.tb.Helper()
	return &hw.Dest{AH: assert.Must(q.dev.PD.NewAH(q.Endpoint.Port, path))(q.dev.tb), QPN: qpn, QKey: hw.DefaultQKey}
}

// DestFor returns the UD destination of peer.
func (q *QP) DestFor(peer *QP) *hw.Dest {
	q.dev.tb.Helper()
	return q.DestForPath(q.Endpoint.PathTo(peer.Endpoint), peer.Num())
}

// Send posts messages under one doorbell, and does not wait. It reuses its buffers, so on
// an RC QP the previous call's messages must have completed.
func (q *QP) Send(dest *hw.Dest, messages ...string) {
	q.dev.tb.Helper()
	var completions [Depth]hw.Completion
	for _, c := range completions[:assert.Must(q.sendCQ.Poll(completions[:]))(q.dev.tb)] {
		assert.OK(q.dev.tb, c.Err())
	}
	wrs := make([]hw.SendWR, len(messages))
	for i, message := range messages {
		sge := q.mr.SGE((Depth+i)*slotSize, len(message))
		copy(sge.Buf, message)
		wrs[i] = hw.SendWR{SGL: []hw.SGE{sge}, Dest: dest}
	}
	assert.Must(q.PostSend(wrs))(q.dev.tb)
}

// A Message is the completion of a receive, and the GRH of a datagram.
type Message struct {
	hw.Completion
	GRHArea []byte // the first hw.GRHSize bytes of a UD receive buffer
	GRH     wire.GRH
}

// Expect checks that messages arrive in order, and returns the last.
func (q *QP) Expect(messages ...string) (m Message) {
	tb := q.dev.tb
	tb.Helper()
	for _, expected := range messages {
		var actual [1]hw.Completion
		assert.WaitUntil(tb, "a message", func() bool { return assert.Must(q.recvCQ.Poll(actual[:]))(tb) == 1 })
		m = Message{Completion: actual[0]}
		assert.OK(tb, m.Err())
		data := bytes.Clone(q.mr.Bytes()[m.ID*slotSize:][:m.Len])
		if q.Config().Type == hw.UD {
			m.GRHArea, data = data[:hw.GRHSize], data[hw.GRHSize:]
		}
		if m.Completion.GRH() {
			m.GRH = assert.Must(wire.ParseGRHArea(m.GRHArea))(tb)
		}
		assert.Equal(tb, "message", string(data), expected)
		q.postRecv(int(m.ID))
	}
	return m
}

// Ping sends a datagram along path, and returns it as peer received it.
func (q *QP) Ping(path hw.Path, peer *QP) Message {
	q.dev.tb.Helper()
	q.Send(q.DestForPath(path, peer.Num()), "ping")
	return peer.Expect("ping")
}

// NewDatagram returns the frame of a datagram to q, without an envelope.
func (q *QP) NewDatagram(payload string) wire.Frame {
	return wire.Frame{
		Header:  wire.Header{Opcode: wire.UD | wire.SendOnly, PKey: wire.DefaultPKey, DestQPN: q.Num(), QKey: hw.DefaultQKey, SrcQPN: 7},
		Payload: []byte(payload),
	}
}

// PostRead posts a read of length bytes from the memory of peer.
func (q *QP) PostRead(peer *QP, length int) {
	q.dev.tb.Helper()
	assert.Must(q.PostSend([]hw.SendWR{{Op: hw.OpRead, SGL: []hw.SGE{q.mr.SGE(Depth*slotSize, length)}, Remote: peer.mr.Remote()}}))(q.dev.tb)
}

// WaitForSend returns the next send completion. Meanwhile it also polls the given devices.
func (q *QP) WaitForSend(others ...*Device) *hw.Completion {
	tb := q.dev.tb
	tb.Helper()
	var completions [1]hw.Completion
	assert.WaitUntil(tb, "a send completion", func() bool {
		for _, d := range others {
			d.NextEvent()
		}
		return assert.Must(q.sendCQ.Poll(completions[:]))(tb) == 1
	})
	return &completions[0]
}
