//go:build lab

package lab_test

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab/node"
)

// A request is a work request whose buffers are offsets into the regions of the
// requester (local) and the responder (remote).
type request struct {
	op                  hw.Opcode
	local, remote, size int
	imm                 uint32
	operand, compare    uint64
}

// A scenario is a batch of requests that is posted on a new connection.
type scenario struct {
	name     string
	requests []request

	size          int       // of each region; by default regionSize
	missingAccess hw.Access // removed from the responder's region
	wrongKey      bool
	lateReceives  bool      // receives are posted only after an RNR NAK
	status        hw.Status // expected of every request
}

const (
	regionSize = 64 << 10
	// With firstPSN, both QPs' PSNs wrap in any multi-packet scenario.
	firstPSN hw.PSN = 1<<24 - 3

	requesterSeed, responderSeed = 1, 2
)

func scenarios(mtu int) []scenario {
	multiPacketSize := 5*mtu + 3
	largeSize := 1500 * mtu // three times dpeng's largest send window
	word := binary.NativeEndian.Uint64(assert.RandomBytes(responderSeed, 8))

	var mixed []request // It has more reads than the initiator depth.
	for i := range 25 {
		at := i * 2048
		mixed = append(mixed,
			request{op: hw.OpWrite, local: at, remote: at + 8, size: 100},
			request{op: hw.OpRead, local: at + 200, remote: at + 8, size: 1500},
			request{op: hw.OpFetchAdd, local: at + 1800, size: 8, operand: 1},
			request{op: hw.OpSend, local: at, remote: at + 1800, size: 99})
	}

	return []scenario{
		{name: "send", requests: []request{
			{op: hw.OpSend},
			{op: hw.OpSendImm, local: 1, remote: 2, size: 7, imm: 0x01020304},
			{op: hw.OpSendImm, local: 9, remote: 99, size: multiPacketSize, imm: 0xfffefdfc},
		}},
		{name: "write", requests: []request{
			{op: hw.OpWrite},
			{op: hw.OpWrite, local: 1, remote: 2, size: 7},
			{op: hw.OpWrite, local: 9, remote: 16, size: mtu},
			{op: hw.OpWrite, local: 77, remote: 2 * mtu, size: multiPacketSize},
		}},
		{name: "write with immediate", requests: []request{
			{op: hw.OpWriteImm, imm: 1},
			{op: hw.OpWriteImm, local: 1, remote: 2, size: 7, imm: 0x01020304},
			{op: hw.OpWriteImm, local: 9, remote: 99, size: multiPacketSize, imm: 0xfffefdfc},
		}},
		{name: "read", requests: []request{
			{op: hw.OpRead},
			{op: hw.OpRead, local: 1, remote: 2, size: 7},
			{op: hw.OpRead, local: 9, remote: 16, size: mtu},
			{op: hw.OpRead, local: 2 * mtu, remote: 77, size: multiPacketSize},
		}},
		{name: "huge write", size: largeSize + 8, requests: []request{{op: hw.OpWrite, local: 3, remote: 5, size: largeSize + 1}}},
		{name: "huge read", size: largeSize + 8, requests: []request{{op: hw.OpRead, local: 3, remote: 5, size: largeSize + 1}}},
		{name: "atomics", requests: []request{
			{op: hw.OpCompareSwap, local: 0, size: 8, compare: word + 1, operand: 7},
			{op: hw.OpCompareSwap, local: 8, size: 8, compare: word, operand: 0x0102030405060708},
			{op: hw.OpFetchAdd, local: 16, size: 8, operand: 0xff000000000000ff},
			{op: hw.OpFetchAdd, local: 24, size: 8, operand: 1},
		}},
		{name: "mixed", requests: mixed},

		{name: "late receive", lateReceives: true, requests: []request{{op: hw.OpSend, size: multiPacketSize}}},
		{name: "late receive for an immediate", lateReceives: true, requests: []request{{op: hw.OpWriteImm, size: multiPacketSize, imm: 5}}},
		{name: "no receive", status: hw.RNRRetryExceeded, requests: []request{{op: hw.OpSend, size: 7}}},

		{name: "write with a wrong key", wrongKey: true, status: hw.RemoteAccessError, requests: []request{{op: hw.OpWrite, size: multiPacketSize}}},
		{name: "read past the end", status: hw.RemoteAccessError, requests: []request{{op: hw.OpRead, remote: regionSize - 7, size: 8}}},
		{name: "atomic without remote-atomic access", missingAccess: hw.RemoteAtomic, status: hw.RemoteAccessError, requests: []request{{op: hw.OpFetchAdd, size: 8, operand: 1}}},
	}
}

func testVerbs(t *testing.T, g *guest) {
	port := startPeer(t, g)
	for _, s := range scenarios(int(g.mtu)) {
		for _, f := range families {
			for _, from := range []string{"dpeng", "kernel"} {
				t.Run(fmt.Sprintf("%s/%s/from %s", s.name, f.name, from), func(t *testing.T) {
					size := cmp.Or(s.size, regionSize)
					requester := node.Config{Memory: assert.RandomBytes(requesterSeed, size), Access: hw.LocalWrite}
					responder := node.Config{Memory: assert.RandomBytes(responderSeed, size), Access: hw.FullAccess &^ s.missingAccess}
					openSoft := func(cfg node.Config) side {
						cfg.Addr = f.host
						return softSide{node.Open(t, g.host, cfg)}
					}
					openKernel := func(cfg node.Config) side {
						cfg.Addr = f.guest
						return openKernelSide(t, g, port, cfg)
					}
					if from == "dpeng" {
						s.run(t, openSoft(requester), openKernel(responder), requester.Memory, responder.Memory)
					} else {
						s.run(t, openKernel(requester), openSoft(responder), requester.Memory, responder.Memory)
					}
				})
			}
		}
	}
}

// run runs the scenario. local and remote hold the initial contents of the two regions.
func (s *scenario) run(t *testing.T, requester, responder side, local, remote []byte) {
	s.connect(t, requester, responder)
	_, region := responder.address()
	if s.wrongKey {
		region.RKey++
	}
	post := func() {
		for _, r := range s.requests {
			requester.post(r, region)
		}
	}
	switch {
	case s.lateReceives:
		before := responder.rnrNAKs()
		post()
		assert.WaitUntil(t, "an RNR NAK", func() bool { return responder.rnrNAKs() > before })
		s.postReceives(responder)
	case s.status == hw.RNRRetryExceeded:
		post()
	default:
		s.postReceives(responder)
		post()
	}

	for i, r := range s.requests {
		assert.Equal(t, fmt.Sprint("status of request ", i), requester.WaitForCompletion().Status, s.status)
		if s.status != hw.Success {
			continue
		}
		r.applyToModel(local, remote)
		if op, ok := r.receiveOpcode(); ok {
			c := responder.WaitForCompletion()
			assert.Equal(t, fmt.Sprint("receive of request ", i),
				hw.Completion{Status: c.Status, Op: c.Op, Len: c.Len, Imm: c.Imm}, hw.Completion{Op: op, Len: uint32(r.size), Imm: r.imm})
		}
	}
	node.CheckBytes(t, "the requester's region", requester.memory(), local)
	node.CheckBytes(t, "the responder's region", responder.memory(), remote)
}

func (s *scenario) connect(t *testing.T, a, b side) {
	for _, pair := range [][2]side{{a, b}, {b, a}} {
		self, _ := pair[0].address()
		peer, _ := pair[1].address()
		assert.Equal(t, "MTU", self.MTU, peer.MTU)
		self.PSN, peer.PSN = firstPSN, firstPSN
		attr := hw.NewQPAttr(self, peer)
		if s.status == hw.RNRRetryExceeded {
			attr.RNRRetries = 2
		}
		pair[0].Connect(attr)
	}
}

func (s *scenario) postReceives(responder side) {
	for _, r := range s.requests {
		if _, ok := r.receiveOpcode(); ok {
			responder.PostRecv(r.remote, r.size)
		}
	}
}

// receiveOpcode returns the opcode of the receive completion that r generates, if any.
func (r request) receiveOpcode() (op hw.Opcode, ok bool) {
	if r.op == hw.OpWriteImm {
		return hw.OpRecvWriteImm, true
	}
	return hw.OpRecv, r.op.IsSend()
}

// applyToModel executes r on copies of the two regions.
func (r request) applyToModel(local, remote []byte) {
	local, remote = local[r.local:][:r.size], remote[r.remote:][:r.size]
	if !r.op.IsReadOrAtomic() {
		copy(remote, local)
		return
	}
	copy(local, remote)
	switch order := binary.NativeEndian; {
	case r.op == hw.OpFetchAdd:
		order.PutUint64(remote, order.Uint64(remote)+r.operand)
	case r.op == hw.OpCompareSwap && order.Uint64(remote) == r.compare:
		order.PutUint64(remote, r.operand)
	}
}
