package blocking_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/engine/netconn"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// makeMessage returns message number seq of sender. It starts with both numbers.
func makeMessage(sender, seq int) []byte {
	return append([]byte{byte(sender), byte(seq)}, bytes.Repeat([]byte{byte(sender ^ seq)}, (sender*331+seq*seq*97)%(window/2-1))...)
}

func TestConcurrentSendAndRecvInBothDirections(t *testing.T) {
	const senderCount, messageCount = 8, 100
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		var seen [2][senderCount][messageCount]atomic.Int32
		assert.OK(t, runConcurrently(4*senderCount, func(i int) error {
			c, buf := []endpoint{a, b}[i%2], make([]byte, window)
			for seq := range messageCount {
				if i/2 < senderCount {
					if err := c.Send(ctx, makeMessage(i/2, seq)); err != nil {
						return err
					}
					continue
				}
				n, err := c.Recv(ctx, buf)
				if err != nil || !bytes.Equal(buf[:n], makeMessage(int(buf[0]), int(buf[1]))) || seen[i%2][buf[0]][buf[1]].Inc() > 1 {
					return errors.Join(err, fmt.Errorf("message %v of %d bytes is wrong or repeated", buf[:2], n))
				}
			}
			return nil
		}))
	})
}

func TestFullWindowBlocksSendWithoutLoss(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		const windowMessageCount = window / 8 // 4 bytes of data and 4 of header each; far more than the receive depth.
		for i := range windowMessageCount {
			assert.OK(t, a.Send(ctx, fmt.Appendf(nil, "%04d", i)))
		}
		shortCtx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		assert.Error(t, a.Send(shortCtx, []byte("lost")), context.DeadlineExceeded, "")
		last := runAsync(func() error { return errors.Join(a.Send(ctx, fmt.Appendf(nil, "%04d", windowMessageCount)), a.Close()) })

		buf := make([]byte, 4)
		for i := range windowMessageCount + 1 {
			assert.Must(b.Recv(ctx, buf))(t)
			assert.Equal(t, "message", string(buf), fmt.Sprintf("%04d", i))
		}
		assert.Error(t, assert.Err(b.Recv(ctx, buf)), io.EOF, "")
		assert.OK(t, assert.Receive(t, "the last send", last))
		assert.Equal(t, "RNR NAKs", assert.Must(b.engine.Counters(1))(t).RNRNAKs, 0)
	})
}

func TestMessageSizes(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		assert.Equal(t, "the listener's MaxMessage", b.MaxMessage(), window/2)
		buf := make([]byte, window)
		assert.Error(t, a.Send(ctx, buf[:window/2+1]), hw.ErrLimit, "2048")
		for _, size := range []int{0, window/4 - 9, window / 2, window / 2, 1} {
			assert.OK(t, a.Send(ctx, buf[:size]))
			if size > 0 {
				n, err := b.Recv(ctx, buf[:size-1])
				assert.Error(t, err, io.ErrShortBuffer, "")
				assert.Equal(t, "required buffer length", n, size)
			}
			assert.Equal(t, "length", assert.Must(b.Recv(ctx, buf))(t), size)
		}
	})
}

func TestCanceledRecvConsumesNoMessage(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		reason, buf := errors.New("test cause"), make([]byte, 5)
		shortCtx, cancel := context.WithTimeoutCause(ctx, time.Millisecond, reason)
		defer cancel()
		assert.Error(t, runConcurrently(3, func(int) error { return assert.Err(b.Recv(shortCtx, buf)) }), reason, "")
		assert.OK(t, a.Send(ctx, []byte("hello")))
		assert.Equal(t, "the canceled calls' buffer", buf, make([]byte, 5))
		assert.Must(b.Recv(ctx, buf))(t)
		assert.Equal(t, "message", string(buf), "hello")
	})
}

func TestEngineCloseSendsEOFAfterTheMessages(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		assert.OK(t, a.Send(ctx, []byte("last")))
		enginetest.Close(t, a.engine)
		assert.Receive(t, "the disconnection", b.Done())
		assert.Equal(t, "length", assert.Must(b.Recv(ctx, make([]byte, 9)))(t), 4)
		assert.Error(t, assert.Err(b.Recv(ctx, nil)), io.EOF, "")
		assert.OK(t, b.Close())
	})
}

func TestRecvAfterFailureReturnsBufferedMessagesThenError(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		assert.OK(t, a.Send(ctx, []byte("last")))
		assert.Error(t, a.Write(ctx, a.mr.SGE(0, 8), b.mr.Remote().Add(regionSize)), hw.RemoteAccessError, "")
		assert.Receive(t, "the disconnection", b.Done())
		assert.Equal(t, "length", assert.Must(b.Recv(ctx, make([]byte, 9)))(t), 4)
		if _, err := b.Recv(ctx, nil); err == nil || errors.Is(err, io.EOF) || !errors.Is(err, b.Err()) {
			t.Errorf("Recv returned %v, expected the connection's error: %v", err, b.Err())
		}
		assert.OK(t, b.Close())
	})
}

func TestListenerRejectsOtherProtocolsAndKeepsAccepting(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	l := assert.Must(blocking.Listen(e, ":0"))(t)
	address := enginetest.FormatAddress(t, e, l.Addr().Port())
	accepted := runAsync(func() error { return assert.Err(l.Accept(t.Context())) })
	assert.Error(t, assert.Err(e.Dial(t.Context(), address)), hw.ErrRefused, "")
	assert.Error(t, assert.Err(netconn.Dial(t.Context(), e, address)), blocking.ErrProtocol, "blocking and netconn")
	assert.Error(t, assert.Err(blocking.Config{Window: 5000}.Dial(t.Context(), e, address)), hw.ErrInvalid, "power of two")
	assert.Error(t, assert.Err(blocking.Config{Timeout: -1}.Listen(e, ":0")), hw.ErrInvalid, "Timeout")
	assert.Must(blocking.Dial(t.Context(), e, address))(t)
	assert.OK(t, assert.Receive(t, "a connection", accepted))

	assert.OK(t, l.Close())
	assert.Error(t, assert.Err(l.Accept(t.Context())), hw.ErrClosed, "")
	assert.Error(t, assert.Err(blocking.Dial(t.Context(), e, address)), hw.ErrNoListener, "")

	engineListener, address := enginetest.Listen(t, e)
	accepted = runAsync(func() error { return assert.Err(engineListener.Accept(t.Context())) })
	assert.Error(t, assert.Err(blocking.Dial(t.Context(), e, address)), blocking.ErrProtocol, "")
	assert.OK(t, assert.Receive(t, "an engine.Conn", accepted))
}
