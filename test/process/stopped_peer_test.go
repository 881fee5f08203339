package process

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// Each call must return while the server is still stopped.
func TestCallsReturnAtTheirDeadlineAndConnectionSurvives(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		const length = 3 << 20
		s := startStore(t, clientDevice, serverDevice)
		conn, ctx := s.dial(t, blocking.Config{}), assert.Context(t)
		local := assert.Must(s.Alloc(storeSize, hw.LocalWrite))(t)
		source, destination := local.SGE(0, length), local.SGE(length, 4096)
		counter := s.Registered.Add(storeSize - 8)
		for range 10 { // On shm, the server maps the source meanwhile.
			assert.OK(t, conn.Write(ctx, source, s.Registered.Remote))
		}
		fillBytes(source.Buf, originalByte)

		s.server.stop()
		for _, call := range []func(context.Context) error{
			func(ctx context.Context) error { return conn.Write(ctx, source, s.Registered.Remote) },
			func(ctx context.Context) error { return conn.Read(ctx, destination, s.Registered.Remote) },
			func(ctx context.Context) error { return conn.Send(ctx, []byte("late")) },
			func(ctx context.Context) error { return assert.Err(conn.FetchAdd(ctx, counter, 1)) },
			func(ctx context.Context) error {
				return assert.Err(conn.Memory(ctx, s.Registered).ReadAt(make([]byte, 8), 0))
			},
		} {
			callCtx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
			err := call(callCtx)
			cancel()
			assert.Error(t, err, context.DeadlineExceeded, "")
			assert.Error(t, err, blocking.ErrOutcomeUnknown, "")
		}
		fillBytes(local.Bytes(), reusedByte)
		s.server.resume()

		expectMessage(t, conn, "late")
		assert.Equal(t, "the counter", assert.Must(conn.FetchAdd(ctx, counter, 0))(t), 1)
		assert.Equal(t, "original bytes at the server", countBytes(readRegion(t, conn, s.Registered, length), originalByte), length)
		assert.Equal(t, "unchanged bytes of the reused buffers", countBytes(local.Bytes(), reusedByte), storeSize)
	})
}

func TestCanceledLongWriteSendsOnlyAPrefixOfItsOriginalBytes(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		s := startStore(t, clientDevice, serverDevice)
		conn, local := s.dial(t, blocking.Config{}), assert.Must(s.Alloc(storeSize, 0))(t)
		fillBytes(local.Bytes(), originalByte)
		s.server.stop()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		assert.Error(t, conn.Write(ctx, local.SGE(0, storeSize), s.Registered.Remote), blocking.ErrOutcomeUnknown, "deadline")
		fillBytes(local.Bytes(), reusedByte)
		s.server.resume()

		content := readRegion(t, conn, s.Registered, storeSize)
		written := countBytes(content, originalByte)
		assert.Equal(t, "the write is partial", written > 0 && written < storeSize, true)
		assert.Equal(t, "zero bytes after it", countBytes(content[written:], 0), storeSize-written)
	})
}

// stopDuringCopy stops the child while it copies one write of writeAlternately to target.
func (c *child) stopDuringCopy(target []byte) {
	c.t.Helper()
	assert.WaitUntil(c.t, "a stop during a copy", func() bool {
		c.resume()
		for _, value := range []byte{originalByte, alternateByte, originalByte} {
			assert.WaitUntil(c.t, "a write", func() bool { return target[len(target)-1] == value })
		}
		c.stop()
		return countBytes(target, originalByte) > 0 && countBytes(target, alternateByte) > 0
	})
}

func TestStoppedWriterCannotChangeABufferAfterClose(t *testing.T) {
	const length = 512 << 10 // one copy
	ctx, device := assert.Context(t), enginetest.NewShmDeviceName()
	s := startStore(t, device, device)
	listener := assert.Must(blocking.Listen(s.Engine, ":7100"))(t)
	buffers := assert.Must(pool.New(s.Engine, pool.Config{Access: hw.RemoteWrite | hw.RemoteRead}))(t)
	buffer, neighbor := assert.Must(buffers.Get(ctx, length))(t), assert.Must(buffers.Get(ctx, length))(t)
	writing := s.server.client.Go("Node.WriteUntilFailure", "127.0.0.1:7100", new(None), nil)
	conn := assert.Must(listener.Accept(ctx))(t)
	assert.OK(t, conn.Send(ctx, assert.Must(blocking.Region{Remote: buffer.Remote(), Len: length}.MarshalBinary())(t)))

	// The first writes go through the ring, until the writer has mapped the buffer.
	s.server.waitForMapping(findOwnInode(t, buffer.Remote()), "rw-s")
	s.server.stopDuringCopy(buffer.Buf)
	fillBytes(neighbor.Buf, 1)
	assert.OK(t, conn.Close())
	fillBytes(buffer.Buf, reusedByte)
	s.server.resume()
	assert.OK(t, assert.Receive(t, "the end of the writes", writing.Done).Error)
	assert.Equal(t, "unchanged bytes of the buffer", countBytes(buffer.Buf, reusedByte), length)
	assert.Equal(t, "unchanged bytes of its neighbor", countBytes(neighbor.Buf, 1), length)

	// The pages that are now private must still be correct for other peers, in both directions.
	conn = s.dial(t, blocking.Config{})
	for range 10 {
		assert.OK(t, conn.Write(ctx, buffer.SGE, s.Registered.Remote))
	}
	assert.Equal(t, "bytes written from the buffer", countBytes(readRegion(t, conn, s.Registered, length), reusedByte), length)
	go func() { _, _ = listener.Accept(ctx) }() // The Dial below reports a failure.
	reader := assert.Must(blocking.Dial(ctx, enginetest.Open(t, engine.Config{Device: device}), "127.0.0.1:7100"))(t)
	for range 10 {
		content := readRegion(t, reader, blocking.Region{Remote: buffer.Remote(), Len: length}, length)
		assert.Equal(t, "bytes read from the buffer", countBytes(content, reusedByte), length)
	}
	assert.OK(t, errors.Join(buffers.Put(buffer), buffers.Put(neighbor)))
}

// On shm the server copies each write to its Register memory out of the client's buffer.
func TestStoppedResponderCannotCopyAReusedBuffer(t *testing.T) {
	const length = 512 << 10 // one copy
	device, fileName := enginetest.NewShmDeviceName(), filepath.Join(t.TempDir(), "region")
	s := startStore(t, device, device)
	assert.OK(t, os.WriteFile(fileName, make([]byte, length), 0o600))
	region, target := call[blocking.Region](s.server, "RegisterFile", fileName), assert.Must(mapFile(fileName))(t)
	defer func() { assert.OK(t, unix.Munmap(target)) }()
	source := assert.Must(s.Alloc(2*length, 0))(t)
	for range 3 {
		conn := s.dial(t, blocking.Config{})
		ctx, cancel := context.WithCancel(assert.Context(t))
		result := make(chan error, 1)
		go func() { result <- writeAlternately(ctx, conn, source, region) }()
		s.server.waitForMapping(findOwnInode(t, source.Remote()), "r--s")
		s.server.stopDuringCopy(target)
		cancel()
		assert.Error(t, assert.Receive(t, "the canceled write", result), context.Canceled, "")
		fillBytes(source.Bytes(), reusedByte)
		s.server.resume()

		content := readRegion(t, conn, region, length)
		assert.Equal(t, "bytes of the canceled write at the server", max(countBytes(content, originalByte), countBytes(content, alternateByte)), length)
	}
}

// findOwnInode is findInode for a region of the test's process.
func findOwnInode(t *testing.T, region hw.Remote) uint64 {
	t.Helper()
	return (&child{t: t, cmd: &exec.Cmd{Process: &os.Process{Pid: os.Getpid()}}}).findInode(region)
}
