package shm_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/soft/internal/shm"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A testDevice is a device that a fake peer has dialed. The test fails if the device leaks
// a descriptor or a mapping.
type testDevice struct {
	hw.Device
	peer    *shm.FakePeer
	peerLID hw.LID
	logged  assert.Log
}

func newTestDevice(t *testing.T, capture func(hw.LinkLayer, []byte)) *testDevice {
	t.Helper()
	hwtest.CheckLeaks(t)
	device, fabric := new(testDevice), fmt.Sprintf("test-%x", rand.Uint64())
	device.Device = assert.Must(soft.Open(soft.Config{Name: "shm:" + fabric, Capture: capture, Logger: device.logged.Logger()}))(t)
	t.Cleanup(func() { assert.OK(t, device.Close()) })
	lid := assert.Must(device.Port(1))(t).LID
	device.peer, device.peerLID = shm.NewFakePeer(t, fabric, lid), lid%0x1000+1
	return device
}

// connect returns a QP that is connected to the fake peer's.
func (device *testDevice) connect(t *testing.T, pd hw.PD, cfg hw.QPConfig) hw.QP {
	t.Helper()
	qp := assert.Must(pd.NewQP(cfg))(t)
	peer := hw.Endpoint{LID: device.peerLID, QPN: shm.FakePeerQPN, MTU: 4096, Reads: 1}
	assert.OK(t, hw.Connect(qp, hw.NewQPAttr(assert.Must(hw.NewEndpoint(device, qp, 1, 0))(t), peer)))
	return qp
}

// For any control datagrams, the port closes the socket after the peer does and leaks
// nothing. In script, each datagram follows a prefix byte: length<<1 | hasDescriptor.
func FuzzControlMessages(f *testing.F) {
	var script []byte
	for _, datagram := range shm.Datagrams(1) {
		prefix := byte(len(datagram) << 1)
		f.Add(slices.Concat(script, []byte{prefix | 1}, datagram, script))
		if len(datagram) == 1 {
			f.Add(slices.Concat(script, []byte{prefix}, datagram))
			prefix |= 1
		}
		script = slices.Concat(script, []byte{prefix}, datagram)
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		device := newTestDevice(t, nil)
		for script = script[:min(len(script), 1024)]; len(script) > 0; {
			end := min(1+int(script[0]>>1), len(script))
			device.peer.SendDatagram(script[1:end], script[0]&1 != 0)
			script = script[end:]
		}
		device.peer.Disconnect()
	})
}

// The device's memory has four zones. Keys and addresses differ between runs, so a batch
// refers to them by placeholders.
const (
	zoneSize                               = 256
	foreign, writable, readable, receiving = 0, 1, 2, 3 // foreign is in another protection domain

	keyPlaceholder     = 0x4b455900       // plus the zone
	addressPlaceholder = 0x41444452 << 16 // plus the offset
	data               = 0x0102030405060708
)

// deliverBatch sends packets to a QP, and returns the device's memory and completions.
func deliverBatch(t *testing.T, typ hw.QPType, count uint8, packets []byte) (memory []byte, completions []hw.Completion) {
	t.Helper()
	device := newTestDevice(t, nil)
	device.peer.Connect(device.peerLID)
	le := binary.LittleEndian

	memory = make([]byte, 1<<16+4*zoneSize)
	memory = memory[-memutil.Addr(memory)%(1<<16):][:4*zoneSize]
	packets = bytes.ReplaceAll(packets, le.AppendUint64(nil, addressPlaceholder)[2:], le.AppendUint64(nil, memutil.Addr(memory))[2:])
	pd, other := assert.Must(device.NewPD())(t), assert.Must(device.NewPD())(t)
	var mr hw.MR
	for zone, access := range []hw.Access{foreign: hw.FullAccess, writable: hw.FullAccess | hw.RemoteInvalidate, readable: hw.LocalWrite | hw.RemoteRead, receiving: hw.LocalWrite} {
		domain := pd
		if zone == foreign {
			domain = other
		}
		mr = assert.Must(domain.Register(memory[zone*zoneSize:][:zoneSize], access))(t)
		packets = bytes.ReplaceAll(packets, le.AppendUint32(nil, uint32(keyPlaceholder+zone)), le.AppendUint32(nil, uint32(mr.Remote().RKey)))
	}

	cq := assert.Must(device.NewCQ(8))(t)
	qp := device.connect(t, pd, hw.QPConfig{Type: typ, SendCQ: cq})
	assert.Must(qp.PostRecv([]hw.RecvWR{{ID: 0, SGL: []hw.SGE{mr.SGE(0, 64)}}, {ID: 1, SGL: []hw.SGE{mr.SGE(64, 64)}}}))(t)

	device.peer.SendBatch(typ, qp.Num(), count, packets)
	assert.WaitUntil(t, "the event queue to drain", func() bool { return device.NextEvent().Kind == hw.EventNone })
	assert.OK(t, qp.Close())
	completions = make([]hw.Completion, 8)
	return memory, completions[:assert.Must(cq.Poll(completions))(t)]
}

// encodeTarget returns the target part for 8 bytes at the start of zone, followed by more.
func encodeTarget(zone uint64, more ...uint64) []uint64 {
	return append([]uint64{addressPlaceholder + zone*zoneSize, 8<<32 | (keyPlaceholder + zone)}, more...)
}

// samples are well-formed packets, with the offset at which their data is written, or -1.
var samples = map[string]struct {
	typ        hw.QPType
	packet     []byte
	dataOffset int
}{
	"send":               {hw.RC, shm.Packet(hw.OpSend, false, data), receiving * zoneSize},
	"send by reference":  {hw.RC, shm.Packet(hw.OpSend, true), -1},
	"send-invalidate":    {hw.RC, shm.Packet(hw.OpSendInvalidate, false, 8<<32|(keyPlaceholder+writable), data), receiving * zoneSize},
	"datagram":           {hw.UD, shm.Packet(hw.OpSend, false, hw.DefaultQKey, data), receiving*zoneSize + hw.GRHSize},
	"write":              {hw.RC, shm.Packet(hw.OpWrite, false, encodeTarget(writable, data)...), writable * zoneSize},
	"write by reference": {hw.UC, shm.Packet(hw.OpWrite, true, encodeTarget(writable)...), -1},
	"write-imm":          {hw.UC, shm.Packet(hw.OpWriteImm, false, append([]uint64{8 << 32}, encodeTarget(writable, data)...)...), writable * zoneSize},
	"write, no access":   {hw.RC, shm.Packet(hw.OpWrite, false, encodeTarget(readable, data)...), -1},
	"write, other PD":    {hw.RC, shm.Packet(hw.OpWrite, false, encodeTarget(foreign, data)...), -1},
	"read":               {hw.RC, shm.Packet(hw.OpRead, false, encodeTarget(readable, 0)...), -1},
	"fetch-add":          {hw.RC, shm.Packet(hw.OpFetchAdd, false, encodeTarget(writable, data, 0)...), writable * zoneSize},
}

// This detects a format change that would make the fuzzer's seeds malformed.
func TestSamplesReachTheResponder(t *testing.T) {
	for name, sample := range samples {
		t.Run(name, func(t *testing.T) {
			memory, _ := deliverBatch(t, sample.typ, 1, sample.packet)
			assert.Equal(t, "offset of the data", bytes.Index(memory, binary.LittleEndian.AppendUint64(nil, data)), sample.dataOffset)
		})
	}
}

// For any packets, the peer writes only memory to which it has access, and each receive
// completes once.
func FuzzBatch(f *testing.F) {
	for _, sample := range samples {
		f.Add(uint8(sample.typ), uint8(1), sample.packet)
		f.Add(uint8(sample.typ), uint8(3), bytes.Repeat(sample.packet, 3))
		f.Add(uint8(sample.typ), uint8(1), sample.packet[:len(sample.packet)-1])
	}
	f.Fuzz(func(t *testing.T, typ, count uint8, packets []byte) {
		memory, completions := deliverBatch(t, hw.QPType(typ%3), count, packets)
		clear(memory[writable*zoneSize:][:zoneSize])
		clear(memory[receiving*zoneSize:][:2*64])
		assert.Equal(t, "the memory that the peer may not write", memory, make([]byte, len(memory)))
		if len(completions) != 2 || completions[0].ID != 0 || completions[1].ID != 1 {
			t.Fatalf("two receives completed as %+v", completions)
		}
	})
}

// For any packets, a port that captures emits only valid frames.
func FuzzCapturedBatch(f *testing.F) {
	for _, sample := range samples {
		f.Add(uint8(sample.typ), uint8(3), bytes.Repeat(sample.packet, 3))
	}
	f.Fuzz(func(t *testing.T, typ, count uint8, packets []byte) {
		device := newTestDevice(t, func(link hw.LinkLayer, frame []byte) {
			if crcs, err := new(wire.Frame).Parse(link, frame); err != nil || !crcs.OK() {
				t.Errorf("frame %x: %v, %+v", frame, err, crcs)
			}
		})
		device.peer.SendHelloAndOffer(device.peerLID)
		cq := assert.Must(device.NewCQ(8))(t)
		qp := device.connect(t, assert.Must(device.NewPD())(t), hw.QPConfig{Type: hw.QPType(typ % 3), SendCQ: cq})
		device.peer.SendBatch(hw.QPType(typ%4), qp.Num(), count, packets)
		device.peer.Disconnect() // The port executes the batch before it closes the socket.
	})
}
