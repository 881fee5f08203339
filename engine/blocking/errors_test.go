package blocking_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestInvalidArgumentFailsOnlyItsCall(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		var region blocking.Region
		assert.OK(t, region.UnmarshalBinary(assert.Must(blocking.RegionOf(b.mr).MarshalBinary())(t)))
		local := a.mr.SGE(0, 16)
		readOnly, deregistered := assert.Must(a.engine.Alloc(16, 0))(t), assert.Must(a.engine.Alloc(16, hw.LocalWrite))(t)
		otherDomain := assert.Must(assert.Must(a.engine.NewDomain())(t).Alloc(16, hw.LocalWrite))(t)
		assert.OK(t, deregistered.Deregister())
		literal := blocking.Region{Remote: b.mr.Remote(), Len: 64}

		for _, c := range []struct {
			err   error
			cause string
		}{
			{a.Write(ctx, hw.SGE{Buf: make([]byte, 16)}, region.Remote), "not registered"},
			{a.Write(ctx, deregistered.SGE(0, 16), region.Remote), "not registered"},
			{a.Write(ctx, otherDomain.SGE(0, 16), region.Remote), "not registered"},
			{a.Write(ctx, hw.SGE{Buf: make([]byte, 16), LKey: local.LKey}, region.Remote), "outside the region"},
			{a.Read(ctx, readOnly.SGE(0, 16), region.Remote), "expected local-write"},
			{a.Read(ctx, local, region.Add(regionSize-15)), "15 bytes left"},
			{a.Read(ctx, local, region.Remote.Add(regionSize+1)), "0 bytes left"},
			{a.Write(ctx, local, region.Add(-16)), "0 bytes left"},
			{a.Write(ctx, local, literal.Add(60)), "4 bytes left"},
			{assert.Err(a.FetchAdd(ctx, region.Add(regionSize), 1)), "0 bytes left"},
		} {
			assert.Error(t, c.err, hw.ErrInvalid, c.cause)
		}
		assert.OK(t, a.Read(ctx, local, region.Add(regionSize-16)))
	})
}

func TestBothEndsReportMissingAccessFlag(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		ctx, a, b := connect(t, engine.Config{Device: client}, engine.Config{Device: server})
		localOnly := assert.Must(b.engine.Alloc(4096, hw.LocalWrite))(t)
		err := a.Write(ctx, a.mr.SGE(0, 100), localOnly.Remote())
		assert.Error(t, err, hw.RemoteAccessError, fmt.Sprintf("write of 100 bytes at %#x, rkey %#x", localOnly.Remote().Addr, localOnly.Remote().RKey))
		if strings.HasPrefix(client, "shm") { // A RoCE NAK carries no reason.
			assert.Contains(t, err.Error(), "without the required access flag, remote-write")
		}
		assert.Receive(t, "the responder's disconnection", b.Done())
		assert.Error(t, b.Err(), engine.ErrQPFailed, "without the required access flag, remote-write (region of 4096 bytes")
	})
}

// An adapter holds the buffer until its QP is flushed; the software HCA keeps the connection.
func TestCanceledReadNeverWritesItsBufferLater(t *testing.T) {
	forEachLink(t, func(ctx context.Context, t *testing.T, a, b endpoint) {
		b.mr.Bytes()[regionSize-1] = 1
		for delay := time.Microsecond; a.Err() == nil && delay < 10*time.Millisecond; delay *= 2 {
			callCtx, cancel := context.WithTimeout(ctx, delay)
			err := a.Read(callCtx, a.mr.SGE(0, regionSize), b.mr.Remote())
			if cancel(); err != nil {
				assert.Error(t, err, context.DeadlineExceeded, "")
			}
			a.mr.Bytes()[regionSize-1] = 2
			if err := a.Send(ctx, nil); err != nil { // It completes after the read.
				assert.Equal(t, "the device is a kernel device", a.engine.Info().Name, os.Getenv("DPENG_DEVICE"))
				assert.Error(t, err, engine.ErrQPFailed, "canceled read")
			}
			assert.Equal(t, "the buffer's last byte", a.mr.Bytes()[regionSize-1], 2)
		}
	})
}
