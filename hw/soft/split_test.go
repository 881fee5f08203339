package soft_test

import (
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestOnlyRequestsKnownToFitAreSplit(t *testing.T) {
	const size, memory = 3 * simMTU, 16 * simMTU
	for op, expected := range map[hw.Opcode]struct{ whole, split []wire.Opcode }{
		hw.OpWrite: {[]wire.Opcode{wire.WriteFirst, wire.WriteMiddle, wire.WriteLast}, slices.Repeat([]wire.Opcode{wire.WriteOnly}, 3)},
		hw.OpRead:  {[]wire.Opcode{wire.ReadRequest}, slices.Repeat([]wire.Opcode{wire.ReadRequest}, 3)},
	} {
		n := newSimNet(1)
		a, b := n.newQPPair(t, hw.RC, memory, nil)
		run := func(offset int, status hw.Status) (sent []wire.Opcode) {
			a.record, a.sent = true, nil
			assert.Must(a.qp.PostSend([]hw.SendWR{{Op: op, SGL: []hw.SGE{a.mr.SGE(0, size)}, Remote: b.mr.Remote().Add(offset)}}))(t)
			n.runFor(time.Millisecond)
			assert.Equal(t, "status", a.poll(t)[0].Status, status)
			for _, h := range a.sent {
				sent = append(sent, h.Opcode)
			}
			return sent
		}
		assert.Equal(t, "at the region's start", run(0, hw.Success), expected.whole)
		assert.Equal(t, "at its end", run(memory-size, hw.Success), expected.whole)
		assert.Equal(t, "in between", run(size+1, hw.Success), expected.split)

		a.mr.Bytes()[0] = 1
		assert.Equal(t, "past its end", run(memory-size+1, hw.RemoteAccessError), expected.whole)
		assert.Equal(t, "the first bytes", []byte{a.mr.Bytes()[0], b.mr.Bytes()[memory-size+1]}, []byte{1, 0})
	}
}
