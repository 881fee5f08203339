package process

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestTransfersUnderCPUConstraints(t *testing.T) {
	var allowed, oneCore unix.CPUSet
	assert.OK(t, unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; oneCore.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			oneCore.Set(cpu)
		}
	}
	for name, opts := range map[string]options{
		"unconstrained":          {},
		"GOMAXPROCS=1":           {env: []string{"GOMAXPROCS=1"}},
		"one core":               {cpus: &oneCore},
		"one core, GOMAXPROCS=4": {cpus: &oneCore, env: []string{"GOMAXPROCS=4"}},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := connectChildren(t, opts)
			for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead} {
				for _, size := range []int{8, 300_000} {
					checkTransfer(t, a, b, op, size, false)
					checkTransfer(t, a, b, op, size, true)
				}
			}
		})
	}
}

// checkTransfer repeats a transfer until the regions use their fastest path, and then
// transfers different data once.
func checkTransfer(t *testing.T, a, b *child, op hw.Opcode, size int, onHeap bool) {
	t.Helper()
	from, to := a, b
	if op == hw.OpRead {
		from, to = b, a
	}
	data := assert.RandomBytes(byte(op), 2*size)
	source := from.register(Region{Data: data, Access: hw.FullAccess, OnHeap: onHeap})
	target := to.register(Region{Data: make([]byte, size), Access: hw.FullAccess, OnHeap: onHeap})

	for _, count := range []uint64{2 * streamDepth, 1} {
		last := int(count-1) % 2 * size // where the last request's data starts
		switch op {
		case hw.OpSend:
			b.startStream(Stream{Op: hw.OpRecv, Local: target, Size: size, Count: count})
			a.runStream(Stream{Op: op, Local: source, Size: size, Count: count})
			assert.Equal(t, "receives", b.waitForStream().Succeeded, count)
		case hw.OpWrite:
			a.runStream(Stream{Op: op, Local: source, Remote: target, Size: size, Count: count})
		default:
			a.runStream(Stream{Op: op, Local: target, Remote: source.Add(last), Size: size, Count: count})
		}
		if !bytes.Equal(to.readRegion(target), data[last:][:size]) {
			t.Errorf("%d × %v of %d bytes, onHeap %v: the data differs", count, op, size, onHeap)
		}
	}
}
