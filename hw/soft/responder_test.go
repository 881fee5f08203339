package soft_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// An injectionTarget is a connected QP into which the test injects its peer's packets. Its
// memory has three parts: the first is for the QP's own requests, the second is remoteMR,
// and the third must never change.
type injectionTarget struct {
	*simQP
	peer     *simQP
	remoteMR hw.MR
}

const partSize = 4096

func newInjectionTarget(tb testing.TB, typ hw.QPType) *injectionTarget {
	tb.Helper()
	n := newSimNet(1)
	qp, peer := n.newQPPair(tb, typ, 3*partSize, nil)
	n.partitioned, qp.record = true, true
	return &injectionTarget{qp, peer, assert.Must(qp.pd.Register(qp.mr.Bytes()[partSize:2*partSize], hw.FullAccess))(tb)}
}

// newHeader returns the header of a valid first packet for the QP.
func (target *injectionTarget) newHeader(opcode wire.Opcode, length int) wire.Header {
	return wire.Header{
		Opcode: opcode, PKey: wire.DefaultPKey, DestQPN: target.qp.Num(), PSN: target.peer.endpoint.PSN, AckRequest: true,
		QKey: hw.DefaultQKey, Remote: target.remoteMR.Remote(), DMALen: uint32(length), Operand: 1,
	}
}

func encodePacket(h wire.Header, payload int) []byte {
	packet := bytes.Repeat([]byte{0xee}, h.Opcode.PacketSize(payload))
	h.Put(packet, payload)
	return packet
}

// enqueue writes the ICRC of packet, and adds packet to the receive queue.
func (target *injectionTarget) enqueue(from hw.GID, packet []byte) {
	p := simPacket{grh: wire.GRH{SGID: from, DGID: target.gid}, bytes: packet}
	wireutil.NewGRHFlow(&p.grh).PutICRC(packet, 0)
	target.rxQueue = append(target.rxQueue, p)
}

// inject delivers packet with a valid ICRC, and lets the QP respond.
func (target *injectionTarget) inject(from hw.GID, packet []byte) {
	target.enqueue(from, packet)
	target.net.step()
}

func TestInvalidPacketsModifyNoMemory(t *testing.T) {
	const none wire.Syndrome = 0
	for _, c := range []struct {
		name             string
		opcode           wire.Opcode
		payload          int
		edit             func(*wire.Header)
		expectedCounters hw.Counters
		reply            wire.Syndrome
	}{
		{"unknown QP", wire.UC | wire.WriteOnly, 8, func(h *wire.Header) { h.DestQPN ^= 1 }, hw.Counters{NoQP: 1}, none},
		{"other service", wire.UC | wire.WriteOnly, 8, nil, hw.Counters{NoQP: 1}, none},
		{"other partition", wire.WriteOnly, 8, func(h *wire.Header) { h.PKey = 0x8001 }, hw.Counters{BadPKey: 1}, none},
		{"future PSN", wire.WriteOnly, 8, func(h *wire.Header) { h.PSN = ibproto.AddPSN(h.PSN, 1) }, hw.Counters{OutOfOrder: 1}, wire.NAKSequence},
		{"past PSN", wire.WriteOnly, 8, func(h *wire.Header) { h.PSN = ibproto.AddPSN(h.PSN, -1) }, hw.Counters{Duplicates: 1}, wire.ACK},
		{"duplicate of an unexecuted atomic", wire.FetchAdd, 0, func(h *wire.Header) { h.PSN = ibproto.AddPSN(h.PSN, -1) }, hw.Counters{Duplicates: 1}, none},
		{"wrong rkey", wire.WriteOnly, 8, func(h *wire.Header) { h.Remote.RKey++ }, hw.Counters{Refused: 1}, wire.NAKRemoteAccess},
		{"past the end", wire.WriteOnly, 8, func(h *wire.Header) { h.Remote.Addr += partSize - 7 }, hw.Counters{Refused: 1}, wire.NAKRemoteAccess},
		{"address that wraps", wire.WriteOnly, 8, func(h *wire.Header) { h.Remote.Addr = 1<<64 - 4 }, hw.Counters{Refused: 1}, wire.NAKRemoteAccess},
		{"write that will not fit", wire.WriteFirst, simMTU, func(h *wire.Header) { h.DMALen = partSize + 1 }, hw.Counters{Refused: 1}, wire.NAKRemoteAccess},
		{"longer than DMALen", wire.WriteOnly, 8, func(h *wire.Header) { h.DMALen = 4 }, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"shorter than DMALen", wire.WriteOnly, 8, func(h *wire.Header) { h.DMALen = 12 }, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"above the MTU", wire.WriteOnly, simMTU + 4, nil, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"middle with no first", wire.WriteMiddle, simMTU, nil, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"last with no first", wire.SendLast, 8, nil, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"unaligned atomic", wire.FetchAdd, 0, func(h *wire.Header) { h.Remote.Addr++ }, hw.Counters{Refused: 1}, wire.NAKInvalidRequest},
		{"read past the end", wire.ReadRequest, 0, func(h *wire.Header) { h.DMALen = partSize + 1 }, hw.Counters{Refused: 1}, wire.NAKRemoteAccess},
		{"no receive", wire.SendOnly, 8, nil, hw.Counters{RNRNAKs: 1}, wireutil.NewRNRNAK(ibproto.EncodeRNRTimer(80 * time.Microsecond))},
		{"unsolicited response", wire.ReadResponseOnly, 8, nil, hw.Counters{}, none},
	} {
		t.Run(c.name, func(t *testing.T) {
			target := newInjectionTarget(t, hw.RC)
			h := target.newHeader(c.opcode, c.payload)
			if c.edit != nil {
				c.edit(&h)
			}
			target.inject(target.peer.gid, encodePacket(h, c.payload))
			target.assertMemoryUnchanged(t, c.expectedCounters, c.reply)
		})
	}

	t.Run("another host", func(t *testing.T) {
		target := newInjectionTarget(t, hw.RC)
		target.inject(hw.GID{0xfd, 9}, encodePacket(target.newHeader(wire.WriteOnly, 8), 8))
		target.assertMemoryUnchanged(t, hw.Counters{WrongSource: 1}, none)
	})
	t.Run("truncated", func(t *testing.T) {
		target := newInjectionTarget(t, hw.RC)
		target.inject(target.peer.gid, encodePacket(target.newHeader(wire.WriteOnly, 8), 8)[:wire.MinPacketSize+4])
		target.assertMemoryUnchanged(t, hw.Counters{Malformed: 1}, none)
	})
}

func (target *injectionTarget) assertMemoryUnchanged(t *testing.T, expectedCounters hw.Counters, reply wire.Syndrome) {
	t.Helper()
	var replies, expected []wire.Syndrome
	for _, h := range target.sent {
		replies = append(replies, h.Syndrome)
	}
	if reply != 0 {
		expected = append(expected, reply)
	}
	expectedCounters.PacketsReceived, expectedCounters.PacketsSent = 1, uint64(len(expected))
	assert.Equal(t, "replies", replies, expected)
	assert.Equal(t, "counters", target.counters(t), expectedCounters)
	assert.Equal(t, "memory", target.mr.Bytes(), make([]byte, 3*partSize))
}

func TestMTUMismatchNamesTheFix(t *testing.T) {
	target := newInjectionTarget(t, hw.RC)
	target.inject(target.peer.gid, encodePacket(target.newHeader(wire.WriteFirst, 4*simMTU), 2*simMTU))
	assert.Equal(t, "logged", target.net.log.HasLine("same MTU", "mtu=256", "payload=512"), true)
}

func TestDuplicateAtomicIsReplayedAndDuplicateReadReexecuted(t *testing.T) {
	target := newInjectionTarget(t, hw.RC)
	add, read := target.newHeader(wire.FetchAdd, 8), target.newHeader(wire.ReadRequest, 8)
	read.PSN = ibproto.AddPSN(add.PSN, 1)
	for _, h := range []wire.Header{add, read, add, read} {
		target.inject(target.peer.gid, encodePacket(h, 0))
	}
	assert.Equal(t, "counter", binary.NativeEndian.Uint64(target.remoteMR.Bytes()), 1)
	assert.Equal(t, "responses to the duplicates", target.sent[2:], target.sent[:2])
	assert.Equal(t, "opcodes", []wire.Opcode{target.sent[0].Opcode, target.sent[1].Opcode}, []wire.Opcode{wire.AtomicAcknowledge, wire.ReadResponseOnly})
}

func TestOneAckCoversABatch(t *testing.T) {
	target := newInjectionTarget(t, hw.RC)
	h := target.newHeader(wire.WriteOnly, 8)
	for range 10 {
		target.enqueue(target.peer.gid, encodePacket(h, 8))
		h.PSN = ibproto.AddPSN(h.PSN, 1)
	}
	target.net.step()
	assert.Equal(t, "replies", len(target.sent), 1)
	assert.Equal(t, "PSN and MSN", []uint32{uint32(target.sent[0].PSN), target.sent[0].MSN}, []uint32{uint32(ibproto.AddPSN(h.PSN, -1)), 10})
}

// FuzzTransport injects packets from a peer that knows the QP's number, PSNs and one rkey,
// while the QP has requests in flight. Every 8 bytes of input describe one packet.
func FuzzTransport(f *testing.F) {
	f.Add(uint8(hw.RC), []byte{byte(wire.WriteFirst), 0, 64, 0, 2, 0, 0, 0, byte(wire.WriteLast), 1, 64, 0, 0, 0, 0, 0})
	f.Add(uint8(hw.RC), []byte{byte(wire.ReadRequest), 0, 0, 0, 9, 0, 0, 0, byte(wire.ReadRequest), 2, 0, 0, 3, 0, 0, 0})
	f.Add(uint8(hw.RC), []byte{byte(wire.ReadResponseFirst), 1, 64, 0, 0, 0, 0, 0, byte(wire.Acknowledge), 3, 0, 0, 0, 0, 0x60, 0})
	f.Add(uint8(hw.UC), []byte{byte(wire.UC | wire.SendFirst), 0, 64, 0, 0, 0, 0, 0, byte(wire.UC | wire.SendLast), 1, 3, 0, 0, 0, 0, 0})
	f.Add(uint8(hw.UD), []byte{byte(wire.UD | wire.SendOnlyImm), 0, 9, 0, 0, 0, 0, 1})

	f.Fuzz(func(t *testing.T, typ uint8, script []byte) {
		target := newInjectionTarget(t, hw.QPType(typ%3))
		accepted := target.postRequests(t)
		for step := range slices.Chunk(script[:min(len(script), 512)&^7], 8) {
			h := target.newHeader(wire.Opcode(step[0]), int(step[4])*simMTU/2)
			if wireutil.KindOf(h.Opcode) != wireutil.KindRequest {
				h.PSN = target.endpoint.PSN
			}
			h.PSN = ibproto.AddPSN(h.PSN, int(int8(step[1])))
			h.Remote.Addr += uint64(int8(step[3])) * 36
			h.Syndrome, h.AckRequest, h.BECN = wire.Syndrome(step[6]), step[7]&1 != 0, step[7]&2 != 0
			packet := bytes.Repeat([]byte{0xee}, wire.MaxPacketSize)
			size := h.Put(packet, int(step[2])*4) + int(step[2])*4 + wire.ICRCSize
			target.inject(target.peer.gid, packet[:max(size-int(step[5]), wire.MinPacketSize)])
		}

		assert.Equal(t, "memory that no request addresses", target.mr.Bytes()[2*partSize:], make([]byte, partSize))
		assert.OK(t, target.qp.Close())
		var completed []uint64
		for _, c := range target.poll(t) {
			completed = append(completed, c.ID)
		}
		slices.Sort(completed)
		assert.Equal(t, "completed requests", completed, accepted)
	})
}

// postRequests posts each kind of request that the QP supports, and returns their IDs.
func (target *injectionTarget) postRequests(t *testing.T) (ids []uint64) {
	t.Helper()
	buffer := func(size int) []hw.SGE {
		ids = append(ids, uint64(len(ids)))
		return []hw.SGE{target.mr.SGE(len(ids)*2*simMTU, size)}
	}
	for range 2 {
		sgl := buffer(2 * simMTU)
		assert.Must(target.qp.PostRecv([]hw.RecvWR{{ID: ids[len(ids)-1], SGL: sgl}}))(t)
	}
	if target.qp.Config().Type == hw.RC {
		for _, op := range []hw.Opcode{hw.OpSend, hw.OpRead, hw.OpFetchAdd, hw.OpWrite} {
			sgl := buffer(map[hw.Opcode]int{hw.OpSend: 1, hw.OpRead: 2 * simMTU, hw.OpFetchAdd: 8, hw.OpWrite: 300}[op])
			assert.Must(target.qp.PostSend([]hw.SendWR{{ID: ids[len(ids)-1], Op: op, SGL: sgl}}))(t)
		}
	}
	return ids
}
