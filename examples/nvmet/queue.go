package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/asynkron/protoactor-go/actor"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
)

// connectTimeout is how long a new queue waits for its Connect command.
const connectTimeout = time.Minute

var errHostTimeout = errors.New("the host sent no Connect or Keep Alive command within its timeout")

// A queue is the actor of one connection. A command passes through these steps:
//
//	receive completes ─▶ beginCommand ─▶ fetchData ─▶ RDMA read completes ─▶ execute
//	                                     recycle ◀─ send completes ◀─ respond ◀─┘
//
// The actor runs on a poller, so it must not block. A goroutine does each step that may
// block on the buffer pool or the disk, and sends the command back as a message.
type queue struct {
	*target
	id     uint16
	ctx    context.Context
	cancel context.CancelCauseFunc
	conn   *engine.Conn
	self   *actor.PID

	timer      *time.Timer // closes the queue on a Connect or keep-alive timeout
	size       atomic.Uint32
	controller atomic.Pointer[controller] // nil until Connect

	// Accessed only by the actor.
	commands        []command
	repost          [1]hw.RecvWR
	received        uint64
	backgroundCount int // commands that a goroutine owns
	closing         bool
	idle            chan struct{} // closed when closing is set and backgroundCount is 0
}

// A command is a slot for one NVMe command: its receive buffer and its state.
type command struct {
	sqe
	id      uint64 // the ID of its work requests
	capsule [1]hw.SGE
	run     func() // executes the command; created once, to avoid an allocation per command

	buffer      pool.Buffer // unused for in-capsule data
	data        []byte
	returnsData bool // data is written to the host
	status      status
	result      uint64

	cqe  [cqeSize]byte
	sges [2]hw.SGE
	wrs  [2]hw.SendWR
}

// The actor's messages, other than completions.
type (
	bufferAcquired command // the command has a pool buffer
	executed       command
	closed         struct{} // no more completions follow
)

// serveQueue accepts a connection, serves it until it closes, and frees its resources.
func (t *target) serveQueue(ctx context.Context, r *engine.Request, id uint16, size int) (err error) {
	defer t.reject(r, rejectNoResources) // does nothing after Accept
	// A host may reuse a queue entry as soon as it receives the response, before the send has
	// completed here. The target therefore has 2*size command slots.
	q := &queue{target: t, id: id, commands: make([]command, 2*size), idle: make(chan struct{})}
	q.size.Store(uint32(size))
	q.ctx, q.cancel = context.WithCancelCause(ctx)
	defer q.cancel(nil)
	q.timer = time.AfterFunc(connectTimeout, func() { q.cancel(errHostTimeout) })
	defer q.timer.Stop()

	capsules, err := t.engine.Alloc(len(q.commands)*(sqeSize+capsuleData), hw.LocalWrite)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, capsules.Close()) }()
	if q.self, err = t.engine.Spawn(q.receive); err != nil {
		return err
	}
	defer t.engine.System().Root.Stop(q.self)

	conn, err := r.Accept(engine.ConnConfig{
		RecvDepth: len(q.commands), SendDepth: 2 * len(q.commands), SendSGEs: 1,
		PrivateData:        le.AppendUint16([]byte{0, 0}, uint16(size)),
		ResponderResources: -1, // The host never reads the target's memory.
		Prepare:            func(conn *engine.Conn) error { return q.prepare(conn, capsules) },
	})
	if err == nil {
		select {
		case <-conn.Done():
		case <-q.ctx.Done():
		}
	}
	if q.cancel(err); q.conn != nil {
		q.close()
	}
	if cause := context.Cause(q.ctx); ctx.Err() == nil && !errors.Is(cause, context.Canceled) {
		return cause
	}
	return nil
}

// prepare posts the receives and subscribes to the CQ before the host can send.
func (q *queue) prepare(conn *engine.Conn, capsules hw.MR) error {
	q.conn = conn
	for i := range q.commands {
		c := &q.commands[i]
		c.id, c.capsule[0] = uint64(i), capsules.SGE(i*(sqeSize+capsuleData), sqeSize+capsuleData)
		c.run = func() {
			c.status = q.dispatch(c)
			q.sendToSelf((*executed)(c))
		}
		q.recycle(c)
	}
	return conn.SendCQ.Subscribe(q.self)
}

// close returns the buffers to the pool, after the HCA and all goroutines have released them.
func (q *queue) close() {
	q.cancelOnError(q.conn.Close())
	<-q.conn.SendCQ.Done()
	q.sendToSelf(closed{})
	<-q.idle
	for i := range q.commands {
		q.cancelOnError(q.buffers.Put(q.commands[i].buffer))
	}
}

func (q *queue) sendToSelf(message any) { q.engine.System().Root.Send(q.self, message) }

// cancelOnError cancels the queue if err is not nil. Errors that result from closing the
// connection are not reported.
func (q *queue) cancelOnError(err error) {
	if errors.Is(err, hw.Flushed) || errors.Is(err, hw.ErrClosed) {
		q.cancel(nil)
	} else if err != nil {
		q.cancel(err)
	}
}

func (q *queue) receive(ctx actor.Context) {
	switch m := ctx.Message().(type) {
	case *cq.Batch:
		for done := m.Next(); done != nil; done = m.Next() {
			q.handleCompletion(done)
		}
		if q.backgroundCount > 0 {
			m.CQ.Yield() // The new goroutines are queued behind this poller's goroutine.
		}
	case *bufferAcquired:
		q.backgroundCount--
		q.fetchData((*command)(m))
	case *executed:
		q.backgroundCount--
		q.respond((*command)(m))
	case closed:
		q.closing = true
	default:
		return
	}
	if q.closing && q.backgroundCount == 0 {
		close(q.idle)
	}
}

func (q *queue) handleCompletion(done *hw.Completion) {
	switch c := &q.commands[done.ID]; {
	case done.Status != hw.Success:
		q.cancelOnError(done.Status)
	case done.Op.IsRecv():
		q.beginCommand(c, c.capsule[0].Buf[:done.Len])
	case done.Op == hw.OpRead:
		q.execute(c)
	default:
		q.recycle(c)
	}
}

// beginCommand parses a capsule, and locates the command's data or gets a buffer for it.
func (q *queue) beginCommand(c *command, capsule []byte) {
	if len(capsule) < sqeSize {
		q.cancel(fmt.Errorf("a capsule has %d bytes, expected at least %d", len(capsule), sqeSize))
		return
	}
	q.received++
	c.sqe, c.data, c.returnsData, c.result = sqe(capsule), nil, false, 0
	c.status = c.validate(len(capsule) - sqeSize)
	var err error
	switch d := c.sgl(); {
	case c.status != success:
		q.respond(c)
	case d.length == 0:
		q.execute(c)
	case d.kind == sglInCapsule:
		c.data = capsule[sqeSize+d.addr:][:d.length]
		q.execute(c)
	default:
		if c.buffer, err = q.buffers.TryGet(d.length); err == nil {
			q.fetchData(c)
			return
		}
		q.backgroundCount++
		go q.waitForBuffer(c)
	}
}

func (q *queue) waitForBuffer(c *command) {
	var err error
	if c.buffer, err = q.buffers.Get(q.ctx, c.sgl().length); err != nil {
		c.status = internalError
		q.sendToSelf((*executed)(c))
		return
	}
	q.sendToSelf((*bufferAcquired)(c))
}

// fetchData posts an RDMA read if the command has data from the host, and otherwise executes
// it.
func (q *queue) fetchData(c *command) {
	if c.data = c.buffer.Buf; !c.hasDataFromHost() {
		q.execute(c)
		return
	}
	c.wrs[0] = c.transferRequest(hw.OpRead, 0)
	q.post(c.wrs[:1])
}

func (q *queue) execute(c *command) {
	q.backgroundCount++
	go c.run()
}

// respond posts the RDMA write of a command's data, if any, followed by its response.
// It does nothing while c.status is pending.
func (q *queue) respond(c *command) {
	if c.status == pending {
		return
	}
	wrs := c.wrs[:0]
	if c.status == success && c.returnsData {
		wrs = append(wrs, c.transferRequest(hw.OpWrite, hw.Unsignaled))
	} else if c.status != success && c.status != internalError && c.status != queueDeleted {
		c.status |= doNotRetry
	}
	le.PutUint64(c.cqe[0:], c.result)
	le.PutUint16(c.cqe[8:], uint16(q.received%uint64(q.size.Load())))
	le.PutUint16(c.cqe[10:], q.id)
	copy(c.cqe[12:14], c.sqe[2:])
	le.PutUint16(c.cqe[14:], uint16(c.status)<<1)

	c.sges[1] = hw.SGE{Buf: c.cqe[:]}
	send := hw.SendWR{ID: c.id, Op: hw.OpSend, Flags: hw.Inline, SGL: c.sges[1:]}
	if d := c.sgl(); d.kind == sglInvalidate && q.canInvalidate {
		send.Op, send.Remote.RKey = hw.OpSendInvalidate, hw.Key(d.key)
	}
	q.post(append(wrs, send))
}

// transferRequest returns the request that transfers data between c.buffer and the host's
// buffer.
func (c *command) transferRequest(op hw.Opcode, flags hw.SendFlags) hw.SendWR {
	d := c.sgl()
	c.sges[0] = c.buffer.SGE
	return hw.SendWR{ID: c.id, Op: op, Flags: flags, SGL: c.sges[:1], Remote: hw.Remote{Addr: d.addr, RKey: hw.Key(d.key)}}
}

// post never finds the send queue full: SendDepth allows two requests per command.
func (q *queue) post(wrs []hw.SendWR) {
	_, err := q.conn.PostSend(wrs)
	q.cancelOnError(err)
}

// recycle frees a command's buffer and reposts its receive.
func (q *queue) recycle(c *command) {
	q.cancelOnError(q.buffers.Put(c.buffer))
	c.buffer = pool.Buffer{}
	q.repost[0] = hw.RecvWR{ID: c.id, SGL: c.capsule[:]}
	_, err := q.conn.PostRecv(q.repost[:])
	q.cancelOnError(err)
}
