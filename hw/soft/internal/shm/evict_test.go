package shm_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/shm"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// Invalidating the key evicts the peer, which fails the QP while it executes that send.
func TestEvictionBySendWithInvalidateCompletesReceiveOnce(t *testing.T) {
	device := newTestDevice(t, nil)
	device.peer.Connect(device.peerLID)
	pd, cq := assert.Must(device.NewPD())(t), assert.Must(device.NewCQ(8))(t)
	target := assert.Must(pd.Alloc(4096, hw.FullAccess|hw.RemoteInvalidate))(t)
	buffer := assert.Must(pd.Alloc(64, hw.LocalWrite))(t)
	qp := device.connect(t, pd, hw.QPConfig{SendCQ: cq})
	assert.Must(qp.PostRecv([]hw.RecvWR{{ID: 1, SGL: []hw.SGE{buffer.SGE(0, 64)}}}))(t)

	key := target.Remote().RKey
	device.peer.StallInWrite(key, qp.Num())
	device.peer.SendBatch(hw.RC, qp.Num(), 1, shm.Packet(hw.OpSendInvalidate, false, 8<<32|uint64(key), data))
	assert.WaitUntil(t, "the access error event", func() bool { return device.NextEvent().Kind == hw.EventQPAccessError })
	completions := make([]hw.Completion, 8)
	assert.Equal(t, "completions", assert.Must(cq.Poll(completions))(t), 1)
	assert.Equal(t, "ID and status", []any{completions[0].ID, completions[0].Status}, []any{uint64(1), hw.Flushed})
}

func TestProtocolErrorNamesTheOffendingValue(t *testing.T) {
	device := newTestDevice(t, nil)
	device.peer.Connect(device.peerLID)
	device.peer.SendDatagram(shm.Datagrams(device.peerLID)[0][:20], false)
	device.peer.Disconnect()
	assert.Equal(t, "the error is logged", device.logged.HasLine("a control message has 20 bytes, expected 32"), true)
}
