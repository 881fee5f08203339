package mlx4_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	slots, stride = 32, 256
	headroomSlots = 9 // 2 KiB of slots, and one
	vlan          = 0x123
	stamp         = 0xffffffff
)

var (
	subject = formattest.Subject{Format: mlx4.Format{}, Geometry: format.Geometry{Slots: slots, Stride: stride}, CQESize: 32}
	rc      = format.SendQueue{Type: hw.RC}
	be      = binary.BigEndian
)

func TestSendBatchRoundTrip(t *testing.T)                 { subject.TestBatches(t) }
func TestSendGeometryRejectsOversizedQueues(t *testing.T) { subject.TestLimits(t) }

func TestSendRingHasHeadroom(t *testing.T) {
	for size, expected := range map[hw.QPSize]format.Geometry{
		{SendDepth: 31, SendSGEs: 1, Inline: 28}:  {Slots: 64, Stride: 64},
		{SendDepth: 32, SendSGEs: 1, Inline: 28}:  {Slots: 128, Stride: 64},
		{SendDepth: 15, SendSGEs: 1, Inline: 29}:  {Slots: 32, Stride: 128},
		{SendDepth: 16, SendSGEs: 1, Inline: 88}:  {Slots: 64, Stride: 128},
		{SendDepth: 23, SendSGEs: 1, Inline: 89}:  {Slots: 32, Stride: 256},
		{SendDepth: 1, SendSGEs: 16, Inline: 512}: {Slots: 4, Stride: 1024},
	} {
		assert.Equal(t, "geometry", assert.Must(subject.SendGeometry(rc, size))(t), expected)
	}
}

func TestRingWithLargerStrideIsFirstInBuffer(t *testing.T) {
	for recvStride, expected := range map[int][2]int{16: {0, 512}, 64: {0, 512}, 128: {512, 0}} {
		send, recv := subject.RingOffsets(format.Geometry{Slots: 8, Stride: 64}, format.Geometry{Slots: 4, Stride: recvStride})
		assert.Equal(t, "offsets", [2]int{send, recv}, expected)
	}
}

func TestWideCQEsDoubleCQStride(t *testing.T) {
	assert.Equal(t, "strides", []int{subject.CQGeometry(3).Stride, mlx4.Format{WideCQEs: true}.CQGeometry(3).Stride}, []int{32, 64})
}

func TestNewSlotsAreStampedAndSoftwareOwned(t *testing.T) {
	expected := make([]byte, stride)
	expected[0], expected[7] = 0x80, stride/16
	for offset := 64; offset < stride; offset += 64 {
		be.PutUint32(expected[offset:], stamp)
	}
	assert.Equal(t, "the ring", subject.NewSendRing(rc).Buf, bytes.Repeat(expected, slots))
}

// The HCA may prefetch any slot of the headroom, so no block there may be valid.
func TestHeadroomIsStampedInEveryPass(t *testing.T) {
	r, sends, random := subject.NewSendRing(rc), subject.Sends(), rand.New(rand.NewPCG(1, 1))
	pool := []hw.SendWR{sends["send"], sends["write"], sends["send-imm"], sends["list"], sends["inline-200"]}
	actual := make([]format.WQE, slots)
	for head := 0; head < 100*slots; {
		wrs, kinds := make([]hw.SendWR, 1+random.IntN(slots-headroomSlots)), 1+random.IntN(len(pool))
		for i := range wrs {
			wrs[i] = pool[random.IntN(kinds)]
		}
		r.Post(wrs...)
		n, _ := r.Reader.Read(format.Tag(head), actual)
		assert.Equal(t, "WQEs read", n, len(wrs))
		for i, wr := range wrs {
			formattest.ExpectWQE(t, &actual[i], wr)
			assert.Equal(t, "owner bit", int(r.Slot(head)[0]>>7), head/slots%2)
			head++
		}
		for ahead := head; ahead < head+headroomSlots; ahead++ {
			slot := r.Slot(ahead)
			assert.Equal(t, "owner bit ahead", int(slot[0]>>7), 1-ahead/slots%2)
			for offset := 64; offset < stride; offset += 64 {
				assert.Equal(t, "first word of a block ahead", be.Uint32(slot[offset:]), stamp)
			}
		}
	}
}

func TestSendReaderRejectsMalformedWQEs(t *testing.T) {
	for name, corrupt := range map[string]func(wqe []byte){
		"a block that is still stamped":    func(wqe []byte) { be.PutUint32(wqe[128:], stamp) },
		"inline data that crosses a block": func(wqe []byte) { wqe[35]++ },
		"a size beyond the slot":           func(wqe []byte) { wqe[7] = stride/16 + 1 },
		"an unknown opcode":                func(wqe []byte) { wqe[3] = 0x1f },
	} {
		r := subject.NewSendRing(rc)
		r.Post(subject.Sends()["inline-200"])
		corrupt(r.Slot(0))
		assert.Equal(t, name, r.ReadOne(t, 0).DataLayout, format.Malformed)
	}
}

func TestServiceLevelPreservesTrafficClassAndFlowLabel(t *testing.T) {
	for expected, to := range map[uint32]format.Address{0x528fedcb: formattest.NewGlobalAddress(), 0xa28fedcb: formattest.NewUntaggedAddress()} {
		r := subject.NewSendRing(formattest.NewSendQueue(hw.UD, wire.InfiniBand))
		r.Post(hw.SendWR{Dest: subject.NewDest(to)})
		assert.Equal(t, "SL, traffic class and flow label word", be.Uint32(r.Buf[16+12:]), expected)
	}
}

func TestUntaggedDiffersFromVLANZero(t *testing.T) {
	zero := formattest.NewTaggedAddress(0)
	zero.SL, zero.VLAN.Priority = 0, 0
	for expected, to := range map[[2]uint16]format.Address{{0x02, 0xffff}: formattest.NewUntaggedAddress(), {0x22, 0}: zero} {
		r, wr := subject.NewSendRing(formattest.NewSendQueue(hw.UD, wire.RoCEv1)), hw.SendWR{Dest: subject.NewDest(to)}
		r.Post(wr)
		assert.Equal(t, "port byte and VLAN field", [2]uint16{uint16(r.Buf[16]), be.Uint16(r.Buf[16+40:])}, expected)
		formattest.ExpectWQE(t, r.ReadOne(t, 0), wr)
	}
}

func FuzzSendReader(f *testing.F) { subject.FuzzSendReader(f) }
func FuzzRecvReader(f *testing.F) { subject.FuzzRecvReader(f) }
func FuzzCQReader(f *testing.F)   { subject.FuzzCQReader(f) }
