package shm_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

const (
	pathMTU  = 1024
	startPSN = 1<<24 - 2
	longSize = 1<<20 + 5 // more than a ring holds
)

// A host is a device with one QP, and the frames that its port has captured.
type host struct {
	hw.Device
	t        *testing.T
	pd       hw.PD
	cq       hw.CQ
	qp       hw.QP
	mr       hw.MR
	endpoint hw.Endpoint
	peer     *host
	dest     *hw.Dest
	frames   chan []byte
}

func newHost(t *testing.T, name string, typ hw.QPType, captures bool) *host {
	t.Helper()
	h, cfg := &host{t: t, frames: make(chan []byte, 1<<14)}, soft.Config{Name: name}
	if captures {
		cfg.Capture = func(_ hw.LinkLayer, frame []byte) { h.frames <- slices.Clone(frame) }
	}
	h.Device = assert.Must(soft.Open(cfg))(t)
	t.Cleanup(func() { assert.OK(t, h.Close()) })
	h.pd, h.cq = assert.Must(h.NewPD())(t), assert.Must(h.NewCQ(16))(t)
	h.mr = assert.Must(h.pd.Alloc(longSize, hw.FullAccess))(t)
	assert.Must(rand.Read(h.mr.Bytes()))(t)
	h.qp = assert.Must(h.pd.NewQP(hw.QPConfig{Type: typ, SendCQ: h.cq}))(t)
	h.endpoint = assert.Must(hw.NewEndpoint(h, h.qp, 1, 0))(t)
	h.endpoint.MTU, h.endpoint.PSN = pathMTU, startPSN
	return h
}

// A setup describes a requester and a responder.
type setup struct {
	typ                                hw.QPType
	global                             bool
	clientCaptureOff, serverCaptureOff bool // that side does not capture
}

func (s setup) connect(t *testing.T) (client, server *host) {
	t.Helper()
	hwtest.CheckLeaks(t)
	name := "shm:test-" + rand.Text()[:12]
	client, server = newHost(t, name, s.typ, !s.clientCaptureOff), newHost(t, name, s.typ, !s.serverCaptureOff)
	client.peer, server.peer = server, client
	for _, h := range []*host{client, server} {
		attr := hw.NewQPAttr(h.endpoint, h.peer.endpoint)
		attr.Path.Global, attr.Path.SL, attr.RNRDelay = s.global, 3, 10*time.Microsecond
		assert.OK(t, hw.Connect(h.qp, attr))
		if s.typ == hw.UD {
			h.dest = &hw.Dest{AH: assert.Must(h.pd.NewAH(1, attr.Path))(t), QPN: attr.DestQPN, QKey: attr.QKey}
		}
	}
	return client, server
}

func (h *host) post(op hw.Opcode, size int) {
	h.t.Helper()
	wr := hw.SendWR{Op: op, Imm: 7, Operand: 9, SGL: []hw.SGE{h.mr.SGE(0, size)}, Remote: h.peer.mr.Remote(), Dest: h.dest}
	assert.Must(h.qp.PostSend([]hw.SendWR{wr}))(h.t)
}

func (h *host) postRecv() {
	h.t.Helper()
	assert.Must(h.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{h.mr.SGE(0, longSize)}}}))(h.t)
}

// pollUntil polls both devices until done returns true.
func (h *host) pollUntil(what string, done func() bool) {
	h.t.Helper()
	assert.WaitUntil(h.t, what, func() bool {
		h.NextEvent()
		h.peer.NextEvent()
		return done()
	})
}

func (h *host) expectCompletion(expected hw.Status) {
	h.t.Helper()
	var c [1]hw.Completion
	h.pollUntil("a completion", func() bool { return assert.Must(h.cq.Poll(c[:]))(h.t) > 0 })
	assert.Equal(h.t, "status", c[0].Status, expected)
}

func (h *host) executeRequest(op hw.Opcode, size int) {
	h.t.Helper()
	receives := op.IsSend() || op == hw.OpWriteImm
	if receives {
		h.peer.postRecv()
	}
	h.post(op, size)
	if h.expectCompletion(hw.Success); receives {
		h.peer.expectCompletion(hw.Success)
	}
}

// drainFrames returns the frames captured since the last call, and checks their addresses.
func (h *host) drainFrames(client *host) (frames []wire.Frame) {
	h.t.Helper()
	for len(h.frames) > 0 {
		var f wire.Frame
		assert.Equal(h.t, "CRCs", assert.Must(f.Parse(hw.InfiniBand, <-h.frames))(h.t), wire.CRCs{ICRC: wire.CRCGood, VCRC: wire.CRCGood})
		from, to := client.endpoint, client.peer.endpoint
		if wireutil.KindOf(f.Header.Opcode) != wireutil.KindRequest {
			from, to = to, from
		}
		assert.Equal(h.t, "addresses", []any{f.LRH.SLID, f.LRH.DLID, f.LRH.SL, f.Header.DestQPN}, []any{from.LID, to.LID, uint8(3), to.QPN})
		if f.Global {
			assert.Equal(h.t, "GIDs", []hw.GID{f.GRH.SGID, f.GRH.DGID}, []hw.GID{from.GID, to.GID})
		}
		frames = append(frames, f)
	}
	return frames
}

// describeFrames returns each frame's opcode, its PSN relative to startPSN, and its length
// or syndrome.
func describeFrames(frames []wire.Frame) (lines []string) {
	for _, f := range frames {
		var detail any = len(f.Payload)
		if f.Header.Opcode == wire.Acknowledge {
			detail = f.Header.Syndrome
		}
		lines = append(lines, fmt.Sprint(f.Header.Opcode, " ", ibproto.SubPSN(f.Header.PSN, startPSN), " ", detail))
	}
	return lines
}

// expectFrames checks that both sides captured the expected frames, and returns them.
func (h *host) expectFrames(expected ...string) []wire.Frame {
	h.t.Helper()
	frames := h.drainFrames(h)
	assert.Equal(h.t, "the requester's frames", describeFrames(frames), expected)
	assert.Equal(h.t, "the responder's frames", h.peer.drainFrames(h), frames)
	return frames
}

func TestCaptureRC(t *testing.T) {
	for _, global := range []bool{false, true} {
		t.Run(fmt.Sprint("global=", global), func(t *testing.T) {
			c, s := setup{global: global}.connect(t)
			c.executeRequest(hw.OpSend, 0)
			assert.Equal(t, "has a GRH", c.expectFrames("RC send-only 0 0", "RC ack 0 ACK")[0].Global, global)

			c.executeRequest(hw.OpWriteImm, 2*pathMTU+1)
			f := c.expectFrames("RC write-first 1 1024", "RC write-middle 2 1024", "RC write-last-imm 3 1", "RC ack 3 ACK")
			assert.Equal(t, "RETH, immediate and MSN", []any{f[0].Header.Remote, f[0].Header.DMALen, f[2].Header.Imm, f[3].Header.MSN},
				[]any{s.mr.Remote(), uint32(2*pathMTU + 1), uint32(7), uint32(2)})

			c.executeRequest(hw.OpRead, 2*pathMTU)
			c.expectFrames("RC read-request 4 0", "RC read-response-first 4 1024", "RC read-response-last 5 1024")

			copy(s.mr.Bytes(), []byte{42, 0, 0, 0, 0, 0, 0, 0})
			c.executeRequest(hw.OpFetchAdd, 8)
			f = c.expectFrames("RC fetch-add 6 0", "RC atomic-ack 6 0")
			assert.Equal(t, "operand and original", []uint64{f[0].Header.Operand, f[1].Header.Original}, []uint64{9, 42})

			assert.Must(c.qp.PostSend([]hw.SendWR{{Op: hw.OpWrite, SGL: []hw.SGE{c.mr.SGE(0, 8)}}}))(t)
			c.expectCompletion(hw.RemoteAccessError)
			c.expectFrames("RC write-only 7 8", "RC ack 7 NAK remote access error")
		})
	}
}

func TestCaptureUnreliable(t *testing.T) {
	t.Run("UC", func(t *testing.T) {
		c, _ := setup{typ: hw.UC}.connect(t)
		c.executeRequest(hw.OpSend, pathMTU+1)
		c.executeRequest(hw.OpWriteImm, 3)
		c.expectFrames("UC send-first 0 1024", "UC send-last 1 1", "UC write-only-imm 2 3")
	})
	t.Run("UD", func(t *testing.T) {
		c, _ := setup{typ: hw.UD, global: true}.connect(t)
		c.executeRequest(hw.OpSend, 4096)
		c.executeRequest(hw.OpSendImm, 1)
		f := c.expectFrames("UD send-only 0 4096", "UD send-only-imm 1 1")[1]
		assert.Equal(t, "GRH and DETH", []any{f.Global, f.Header.QKey, f.Header.SrcQPN}, []any{true, uint32(hw.DefaultQKey), c.qp.Num()})
	})
}

// joinPayloads returns the data in the frames of one message, in PSN order.
func joinPayloads(t *testing.T, frames []wire.Frame, first hw.PSN) []byte {
	t.Helper()
	byPSN := map[int][]byte{}
	for _, f := range frames {
		if op, n := f.Header.Opcode, ibproto.SubPSN(f.Header.PSN, first); op.Has(wire.Payload) {
			assert.Equal(t, "is first, is last", []bool{wireutil.IsFirst(op), wireutil.IsLast(op)}, []bool{n == 0, len(f.Payload) < pathMTU})
			if earlier, ok := byPSN[n]; ok && !bytes.Equal(earlier, f.Payload) {
				t.Fatalf("frame %d was sent again with other data", n)
			}
			byPSN[n] = f.Payload
		}
	}
	var data []byte
	for n := range len(byPSN) {
		data = append(data, byPSN[n]...)
	}
	return data
}

// Without capture, repeated requests would use the one-copy paths, which emit no frames.
func TestCaptureContainsAllDataWhenOneSideCaptures(t *testing.T) {
	for _, s := range []setup{{clientCaptureOff: true}, {serverCaptureOff: true}} {
		t.Run(fmt.Sprintf("%+v", s), func(t *testing.T) {
			client, server := s.connect(t)
			capturing := client
			if s.clientCaptureOff {
				capturing = server
			}
			psn := hw.PSN(startPSN)
			for _, op := range slices.Repeat([]hw.Opcode{hw.OpWrite, hw.OpRead, hw.OpSend}, 3) {
				assert.Must(rand.Read(client.mr.Bytes()))(t)
				client.executeRequest(op, longSize)
				if !bytes.Equal(joinPayloads(t, capturing.drainFrames(client), psn), server.mr.Bytes()) {
					t.Fatalf("the frames of a %v lack its data", op)
				}
				psn = ibproto.AddPSN(psn, ibproto.PacketCount(longSize, pathMTU))
			}
		})
	}
}

func TestCaptureRepeatsPSNsAfterRNR(t *testing.T) {
	// A send gets its RNR NAK at the first packet, and a write with immediate at the last.
	for _, op := range []hw.Opcode{hw.OpSend, hw.OpWriteImm} {
		t.Run(op.String(), func(t *testing.T) {
			client, server := setup{}.connect(t)
			client.post(op, longSize)
			client.pollUntil("an RNR NAK", func() bool { return assert.Must(server.Counters(1))(t).RNRNAKs > 0 })
			server.postRecv()
			client.expectCompletion(hw.Success)
			for _, h := range []*host{client, server} {
				frames := h.drainFrames(client)
				assert.Equal(t, "has an RNR NAK", slices.ContainsFunc(frames, func(f wire.Frame) bool { return wireutil.IsRNRNAK(f.Header.Syndrome) }), true)
				assert.Equal(t, "last frame", describeFrames(frames[len(frames)-1:]), []string{"RC ack 1024 ACK"})
				assert.Equal(t, "has the data", bytes.Equal(joinPayloads(t, frames, startPSN), client.mr.Bytes()), true)
			}
		})
	}
}
