package process

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestPeerIsKilledInMidTransfer(t *testing.T) {
	for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead} {
		for _, onHeap := range []bool{false, true} {
			for _, victim := range []string{"requester", "responder"} {
				t.Run(fmt.Sprintf("%v/onHeap=%v/%s", op, onHeap, victim), func(t *testing.T) {
					killInMidTransfer(t, op, onHeap, victim == "requester")
				})
			}
		}
	}
}

func killInMidTransfer(t *testing.T, op hw.Opcode, onHeap, killRequester bool) {
	t.Helper()
	const size = 256 << 10
	requester, responder := connectChildren(t, options{})
	region := Region{Data: make([]byte, size), Access: hw.FullAccess, OnHeap: onHeap}
	local, remote := requester.register(region), responder.register(region)
	// Writes and reads consume no receive, so these are only flushed.
	responder.startStream(Stream{Op: hw.OpRecv, Local: remote, Size: size, Count: unlimitedCount})
	requester.startStream(Stream{Op: op, Local: local, Remote: remote, Size: size, Count: unlimitedCount})
	requester.waitForProgress()

	victim, survivor, causes := responder, requester, []hw.Status{hw.RetryExceeded, hw.Flushed}
	if killRequester {
		victim, survivor, causes = requester, responder, []hw.Status{hw.Flushed}
	}
	killed := time.Now()
	victim.kill()
	stats := survivor.waitForStream()
	t.Logf("every request had completed %v after the kill", time.Since(killed).Round(10*time.Microsecond))

	// The requester's first failure is Flushed only if it had no request in flight at the
	// kill.
	if !slices.Contains(causes, stats.Failure) {
		t.Errorf("the first failure is %q, expected one of %q", stats.Failure, causes)
	}
	survivor.waitForState(hw.StateError)
	assert.Equal(t, "the statistics after Close", call[StreamStats](survivor, "Close", None{}), stats)
}

// stopInMidCopy stops a writer during its copy to the owner's target region, and returns
// that region's content as torn.
func stopInMidCopy(t *testing.T) (writer, owner *child, target hw.Remote, torn []byte) {
	t.Helper()
	const size = 512 << 10
	writer, owner = connectChildren(t, options{})
	data := assert.RandomBytes(1, 2*size)
	target = owner.registerZeroed(size)
	writer.startStream(Stream{Op: hw.OpWrite, Local: writer.register(Region{Data: data}), Remote: target, Size: size, Count: unlimitedCount})
	writer.waitForMapping(owner.findInode(target), "rw-s")

	// The writes alternate between the two halves of data, each in one copy. A target that
	// equals neither half shows that the writer stopped during a copy.
	assert.WaitUntil(t, "a stop in mid-copy", func() bool {
		writer.resume()
		writer.waitForProgress()
		writer.stop()
		torn = owner.readRegion(target)
		return !bytes.Equal(torn, data[:size]) && !bytes.Equal(torn, data[size:])
	})
	return writer, owner, target, torn
}

func TestDeviceClosesDuringAPeersCopy(t *testing.T) {
	writer, owner, _, _ := stopInMidCopy(t)
	call[StreamStats](owner, "Close", None{})
	writer.resume()
	assert.Equal(t, "the writer's failure", writer.waitForStream().Failure, hw.RetryExceeded)
}

func TestPeerIsStoppedInMidCopy(t *testing.T) {
	writer, owner, target, torn := stopInMidCopy(t)
	call[None](owner, "Deregister", target)
	assert.Equal(t, "the owner's QP", call[hw.State](owner, "GetState", None{}), hw.StateError)
	writer.resume()
	assert.Equal(t, "the writer's failure", writer.waitForStream().Failure, hw.RemoteAccessError)
	if !bytes.Equal(owner.readRegion(target), torn) {
		t.Error("the region changed after Deregister")
	}
}
