package ping

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// A bufferDescriptor is the protocol's only message: the address, rkey and size of a
// client buffer. The server sends one as an acknowledgement, whose fields are ignored.
// The struct's layout, in big-endian order, is the wire format.
type bufferDescriptor struct {
	Addr uint64
	RKey hw.Key
	Size uint32
}

func (d bufferDescriptor) remote() hw.Remote { return hw.Remote{Addr: d.Addr, RKey: d.RKey} }

const descriptorSize = 16

// A session is the client or server side of a connection. It has at most one send
// queue request and one receive outstanding. Its own protection domain keeps other
// peers from accessing its memory.
type session struct {
	engine                           *engine.Engine
	domain                           *engine.Domain
	conn                             *engine.Conn
	handler                          *actor.PID
	messages, data                   hw.MR // messages holds the received descriptor, then the one to send
	sendCompletions, recvCompletions chan hw.Completion
}

func newSession(e *engine.Engine) *session {
	return &session{engine: e, sendCompletions: make(chan hw.Completion, 1), recvCompletions: make(chan hw.Completion, 1)}
}

// ensureBuffer allocates or grows s.data to at least size bytes. The first call also
// creates s.domain.
func (s *session) ensureBuffer(size int, access hw.Access) (err error) {
	switch {
	case s.domain == nil:
		s.domain, err = s.engine.NewDomain()
	case len(s.data.Bytes()) >= size:
		return nil
	default:
		err = s.data.Close()
	}
	if err == nil {
		s.data, err = s.domain.Alloc(size, access)
	}
	return err
}

// connConfig returns the connection's configuration. ensureBuffer must be called first.
func (s *session) connConfig() engine.ConnConfig {
	return engine.ConnConfig{
		Domain: s.domain, SendDepth: 1, RecvDepth: 1, SendSGEs: 1,
		ResponderResources: 1, InitiatorDepth: 1, Prepare: s.prepareConn,
	}
}

func (s *session) prepareConn(conn *engine.Conn) (err error) {
	s.conn = conn
	if s.messages, err = s.domain.Alloc(2*descriptorSize, hw.LocalWrite); err != nil {
		return err
	}
	if s.handler, err = s.engine.Spawn(s.handleMessage); err != nil {
		return err
	}
	return errors.Join(conn.SendCQ.Subscribe(s.handler), s.postReceive())
}

func (s *session) handleMessage(ctx actor.Context) {
	if batch, ok := ctx.Message().(*cq.Batch); ok {
		for c := range batch.All() {
			if c.Op.IsRecv() {
				s.recvCompletions <- *c
			} else {
				s.sendCompletions <- *c
			}
		}
	}
}

func (s *session) postReceive() error {
	_, err := s.conn.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{s.messages.SGE(0, descriptorSize)}}})
	return err
}

// postAndWait posts one work request and waits for its completion.
func (s *session) postAndWait(ctx context.Context, op hw.Opcode, local hw.SGE, remote hw.Remote) error {
	if _, err := s.conn.PostSend([]hw.SendWR{{Op: op, SGL: []hw.SGE{local}, Remote: remote}}); err != nil {
		return err
	}
	_, err := s.waitForCompletion(ctx, s.sendCompletions)
	return err
}

func (s *session) send(ctx context.Context, descriptor bufferDescriptor) error {
	message := s.messages.SGE(descriptorSize, descriptorSize)
	if _, err := binary.Encode(message.Buf, binary.BigEndian, descriptor); err != nil {
		return err
	}
	return s.postAndWait(ctx, hw.OpSend, message, hw.Remote{})
}

func (s *session) receive(ctx context.Context) (descriptor bufferDescriptor, err error) {
	c, err := s.waitForCompletion(ctx, s.recvCompletions)
	if err != nil {
		return descriptor, err
	}
	if c.Op != hw.OpRecv || c.Len != descriptorSize {
		return descriptor, fmt.Errorf("the peer does not implement rping's protocol: completion is a %v of %d bytes, expected a %v of %d",
			c.Op, c.Len, hw.OpRecv, descriptorSize)
	}
	if _, err := binary.Decode(s.messages.Bytes(), binary.BigEndian, &descriptor); err != nil {
		return descriptor, err
	}
	return descriptor, s.postReceive()
}

func (s *session) waitForCompletion(ctx context.Context, completions <-chan hw.Completion) (hw.Completion, error) {
	select {
	case c := <-completions:
		if cause := s.conn.Err(); c.Status == hw.Flushed && cause != nil {
			return c, cause
		}
		return c, c.Err()
	case <-ctx.Done():
		return hw.Completion{}, context.Cause(ctx)
	}
}

// close releases the resources that the session has created so far.
func (s *session) close() (err error) {
	if s.conn != nil {
		err = s.conn.Close()
	}
	if s.handler != nil {
		s.engine.System().Root.Stop(s.handler)
	}
	for _, mr := range []hw.MR{s.messages, s.data} {
		if mr != nil {
			err = errors.Join(err, mr.Close())
		}
	}
	if s.domain != nil {
		err = errors.Join(err, s.domain.Close())
	}
	return err
}
