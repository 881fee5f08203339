package main

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// These tests implement their own NVMe host, to send commands that Linux does not. test/lab
// tests against Linux's host.
func TestMain(m *testing.M) { enginetest.Main(m) }

const (
	testNQN, testHost = "nqn.2026-01.example:volume", "nqn.2026-01.example:host"
	testBlocks        = 1024
	testQueueSize     = 8
)

type fixture struct {
	*target
	t       *testing.T
	client  *engine.Engine
	address string
}

// startTarget runs a target. datasync, if not nil, replaces fdatasync.
func startTarget(t *testing.T, datasync func() error) *fixture {
	t.Helper()
	hwtest.CheckLeaks(t)
	log, cfg := slog.New(slog.NewTextHandler(t.Output(), nil)), engine.Config{Device: enginetest.NewShmDeviceName()}
	v := assert.Must(openVolume(filepath.Join(t.TempDir(), "volume"), testBlocks*blockSize, log))(t)
	if datasync != nil {
		v.datasync = datasync
	}
	f := &fixture{t: t, client: enginetest.Open(t, cfg)}
	f.target = &target{engine: enginetest.Open(t, cfg), volume: v, nqn: testNQN, hosts: []string{testHost}, log: log}
	listener, address := enginetest.Listen(t, f.engine)
	served := make(chan error, 1)
	f.address = address
	go func() { served <- f.serve(t.Context(), listener) }()
	t.Cleanup(func() {
		assert.OK(t, assert.Receive(t, "serve to return", served)) // serve fails if a pool buffer has leaked.
		assert.OK(t, v.file.Close())
	})
	return f
}

// A hostQueue runs one command at a time.
type hostQueue struct {
	*engine.Conn
	t         *testing.T
	id        uint16
	mr        hw.MR
	data      []byte // the buffer of keyed SGLs
	responses chan [cqeSize]byte
}

const (
	capsuleOffset = cqeSize
	dataOffset    = capsuleOffset + sqeSize + capsuleData
)

func (f *fixture) dialWith(ctx context.Context, privateData ...uint16) (*engine.Conn, error) {
	var data []byte
	for _, field := range privateData {
		data = le.AppendUint16(data, field)
	}
	return f.client.DialWith(ctx, f.address, engine.ConnConfig{PrivateData: data})
}

func (f *fixture) dial(id uint16) *hostQueue {
	t := f.t
	t.Helper()
	h := &hostQueue{t: t, id: id, responses: make(chan [cqeSize]byte, 1)}
	h.Conn = assert.Must(f.dialWith(t.Context(), 0, id, testQueueSize, testQueueSize-1))(t)
	h.mr = assert.Must(f.client.Alloc(dataOffset+maxTransfer, hw.FullAccess))(t)
	h.data = h.mr.Bytes()[dataOffset:]
	assert.OK(t, h.SendCQ.Subscribe(assert.Must(f.client.Spawn(func(ctx actor.Context) {
		if batch, ok := ctx.Message().(*cq.Batch); ok {
			for done := range batch.All() {
				if done.Op.IsRecv() && done.Err() == nil {
					h.responses <- [cqeSize]byte(h.mr.Bytes())
				}
			}
		}
	}))(t)))
	return h
}

// dwords maps the dword indexes of a command to their values.
type dwords map[int]uint32

// buildCommand returns a command for namespace 1, with a keyed SGL of n bytes.
func (h *hostQueue) buildCommand(op byte, n int, fields dwords) (s sqe) {
	s[0], s[1], s[2], s[4] = op, 0x40, 0xc1, namespaceID
	le.PutUint64(s[24:], h.mr.Remote().Add(dataOffset).Addr)
	le.PutUint64(s[32:], uint64(n)|uint64(h.mr.Remote().RKey)<<24|sglKeyed<<56)
	for i, v := range fields {
		le.PutUint32(s[4*i:], v)
	}
	return s
}

func (h *hostQueue) submit(s sqe, inCapsule ...byte) {
	h.t.Helper()
	n := copy(h.mr.Bytes()[capsuleOffset:], append(s[:], inCapsule...))
	assert.Must(h.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{h.mr.SGE(0, cqeSize)}}}))(h.t)
	assert.Must(h.PostSend([]hw.SendWR{{SGL: []hw.SGE{h.mr.SGE(capsuleOffset, n)}}}))(h.t)
}

// expectResponse checks the status of the next response, and returns its result.
func (h *hostQueue) expectResponse(expected status) uint64 {
	h.t.Helper()
	cqe := assert.Receive(h.t, "a response", h.responses)
	if expected != success {
		expected |= doNotRetry
	}
	if actual := status(le.Uint16(cqe[14:]) >> 1); actual != expected || le.Uint16(cqe[10:]) != h.id || cqe[12] != 0xc1 {
		h.t.Fatalf("the status is %#x in % x, expected %#x", actual, cqe, expected)
	}
	return le.Uint64(cqe[:])
}

func (h *hostQueue) execute(expected status, op byte, n int, fields dwords) uint64 {
	h.t.Helper()
	h.submit(h.buildCommand(op, n, fields))
	return h.expectResponse(expected)
}

func (h *hostQueue) connect(expected status, controller uint16, subsystem, host string) uint64 {
	h.t.Helper()
	clear(h.data)
	le.PutUint16(h.data[16:], controller)
	copy(h.data[256:], subsystem)
	copy(h.data[512:], host)
	return h.execute(expected, opFabrics, 1024, dwords{1: fabricsConnect, 10: uint32(h.id) << 16, 11: testQueueSize - 1})
}

func (h *hostQueue) configure(config uint32) (state uint64) {
	h.t.Helper()
	h.execute(success, opFabrics, 0, dwords{1: fabricsSet, 11: propertyCC, 12: config})
	return h.execute(success, opFabrics, 0, dwords{1: fabricsGet, 11: propertyCSTS})
}

// associate returns the admin queue and an I/O queue of a new, enabled controller.
func (f *fixture) associate() (admin, io *hostQueue) {
	f.t.Helper()
	admin, io = f.dial(0), f.dial(1)
	id := admin.connect(success, anyController, testNQN, testHost)
	assert.Equal(f.t, "state", admin.configure(configEnable), stateReady)
	io.connect(success, uint16(id), testNQN, testHost)
	return admin, io
}
