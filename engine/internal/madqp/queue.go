package madqp

import (
	"errors"
	"runtime"
	"sync"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	// The receive depths of QP0 and QP1. MADs that find no receive are dropped.
	smiDepth = 8
	gsiDepth = 256

	bufferSize = hw.GRHSize + mad.Size
	sendDepth  = 32
	// maxPostAttempts is how often send yields to the device before it returns
	// hw.ErrQueueFull.
	maxPostAttempts = 1000
)

// A queue is the QP0 or QP1 of a port.
type queue struct {
	mux    *Mux
	port   int
	isQP0  bool // QP0
	qp     hw.QP
	memory hw.MR // a buffer for each receive

	mu              sync.Mutex // guards the fields below
	sendCQ          hw.CQ      // never armed: send polls it
	sendCompletions [sendDepth]hw.Completion
	ah              hw.AH
}

func (x *Mux) addQueue(port int, typ hw.QPType, depth int) (err error) {
	q := &queue{mux: x, port: port, isQP0: typ == hw.SMI}
	if q.sendCQ, err = x.device.NewCQ(sendDepth); err != nil {
		return err
	}
	if q.memory, err = x.pd.Register(make([]byte, depth*bufferSize), hw.LocalWrite); err != nil {
		return err
	}
	size := hw.QPSize{SendDepth: sendDepth, RecvDepth: depth, SendSGEs: 1, Inline: mad.Size}
	if q.qp, err = x.pd.NewQP(hw.QPConfig{Type: typ, SendCQ: q.sendCQ, RecvCQ: x.recvCQ, QPSize: size}); err != nil {
		return err
	}
	attr := hw.QPAttr{Port: port}
	if !q.isQP0 {
		attr.QKey = hw.GSIQKey
	}
	err = hw.Connect(q.qp, attr)
	for i := 0; i < depth && err == nil; i++ {
		err = q.postRecv(uint64(len(x.queues))<<32 | uint64(i))
	}
	x.queues = append(x.queues, q)
	return err
}

// recvBuffer returns the buffer of a receive. The upper 32 bits of id are the queue's
// index, and the lower 32 the buffer's.
func (q *queue) recvBuffer(id uint64) hw.SGE {
	return q.memory.SGE(int(uint32(id))*bufferSize, bufferSize)
}

func (q *queue) postRecv(id uint64) error {
	_, err := q.qp.PostRecv([]hw.RecvWR{{ID: id, SGL: []hw.SGE{q.recvBuffer(id)}}})
	return err
}

// parseMAD returns the MAD of a receive completion and its sender, or false if either is
// invalid.
func (q *queue) parseMAD(c *hw.Completion) (m *mad.MAD, from mad.Address, ok bool) {
	if c.Status != hw.Success || c.Len != bufferSize {
		return nil, from, false
	}
	buffer := q.recvBuffer(c.ID).Buf
	m, err := mad.Parse(buffer[hw.GRHSize:])
	if err != nil {
		return nil, from, false
	}
	info, err := q.mux.device.Port(q.port)
	if err != nil {
		return nil, from, false
	}
	from = mad.Address{QPN: c.SrcQPN, PKeyIndex: c.PKeyIndex}
	if !q.isQP0 {
		from.QKey = hw.GSIQKey
	}
	from.Path, err = wire.ReplyPath(&info, c, buffer)
	return m, from, err == nil
}

// send copies m into the send queue.
func (q *queue) send(m *mad.MAD, to mad.Address) (err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ah == nil {
		q.ah, err = q.mux.pd.NewAH(q.port, to.Path)
	} else {
		err = q.ah.Modify(to.Path)
	}
	if err != nil {
		return err
	}
	wrs := []hw.SendWR{{
		Op: hw.OpSend, Flags: hw.Inline, SGL: []hw.SGE{{Buf: m[:]}},
		Dest: &hw.Dest{AH: q.ah, QPN: to.QPN, QKey: to.QKey, PKeyIndex: to.PKeyIndex},
	}}
	for range maxPostAttempts {
		q.pollSendCQ()
		if _, err = q.qp.PostSend(wrs); !errors.Is(err, hw.ErrQueueFull) {
			break
		}
		runtime.Gosched()
	}
	return err
}

// pollSendCQ frees the slots of completed sends, and moves the QP from SQE back to RTS if
// one failed.
func (q *queue) pollSendCQ() {
	n, _ := q.sendCQ.Poll(q.sendCompletions[:]) // The post reports a closed device.
	for _, c := range q.sendCompletions[:n] {
		if c.Status != hw.Success {
			_ = q.qp.Modify(hw.StateRTS, hw.QPAttr{})
		}
	}
}
