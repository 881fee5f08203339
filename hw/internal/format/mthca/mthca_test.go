package mthca_test

import (
	"encoding/binary"
	"maps"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mthca"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

var (
	subject = formattest.Subject{Format: mthca.Format{}, Geometry: format.Geometry{Slots: 8, Stride: 0x100}, Offset: 0x400, CQESize: 32, TagIsOffset: true}
	rc      = format.SendQueue{Type: hw.RC}
)

func TestSendBatchRoundTrip(t *testing.T)                 { subject.TestBatches(t) }
func TestSendGeometryRejectsOversizedQueues(t *testing.T) { subject.TestLimits(t) }

func TestSendWQEsMatchVectors(t *testing.T) {
	ref, sends := formattest.LoadVectors(t), subject.Sends()
	maps.Copy(sends, subject.ChecksumSends())
	subject.TestSends(t, ref, sends, 0, func(t *testing.T, name string, r formattest.SendRing) {
		ref.Expect(t, "link/"+name, r.Slot(r.Slots-1))
		ref.Expect(t, "record/send", r.Record)
	})
}

func TestReceiveAndCompletionRingsMatchVectors(t *testing.T) {
	newHardwareCQE := func(c hw.Completion) formattest.CQE { return formattest.CQE{Completion: c, HardwareOnly: true} }
	subject.TestRings(t, formattest.LoadVectors(t), map[string]formattest.CQE{
		"csum-low-byte":           formattest.NewDatagramCQE(hw.IPCsumOK, checksum.Result{IPv4: true, IPGood: true, UDP: true, Sum: 0x12ff}),
		"path-bits":               formattest.NewHardwareCQE(0),
		"send-last":               newHardwareCQE(hw.Completion{Op: hw.OpRecv}),
		"send-last-imm":           newHardwareCQE(hw.Completion{Op: hw.OpRecv, Flags: hw.HasImm, Imm: formattest.Imm}),
		"write-last-imm":          newHardwareCQE(hw.Completion{Op: hw.OpRecvWriteImm, Flags: hw.HasImm, Imm: formattest.Imm}),
		"recv-error-stale-fields": newHardwareCQE(hw.Completion{Op: hw.OpRecv, Status: hw.Flushed}),
	}, 32)
}

func TestLinkIsStoredInPreviousSlot(t *testing.T) {
	ref, r, sends := formattest.LoadVectors(t), subject.NewSendRing(rc), subject.Sends()
	r.Post(slices.Repeat([]hw.SendWR{sends["send"]}, 6)...)
	r.Post(sends["read"], sends["fenced"], sends["list"])
	ref.Expect(t, "chain", slices.Concat(r.Slot(5)[:16], r.Slot(6)[:16], r.Slot(7)[:16], r.Slot(0)[:16]))
	ref.Expect(t, "doorbell/chain", r.Register)
	ref.Expect(t, "record/chain", r.Record)
}

func TestSendReaderRejectsCorruptLink(t *testing.T) {
	for name, offset := range map[string]int{"another offset": 2, "another opcode": 3, "no DBD": 7} {
		r := subject.NewSendRing(rc)
		r.Post(subject.Sends()["send"])
		r.Slot(7)[offset] ^= 0x80
		assert.Equal(t, name, r.ReadOne(t, r.Reader.FirstTag()).DataLayout, format.Malformed)
	}
}

func TestDoorbellCoversAtMost255WQEs(t *testing.T) {
	var doorbells []byte
	r, sends := formattest.NewRing(format.Geometry{Slots: 512, Stride: 64}, formattest.QPN), subject.Sends()
	r.Doorbell = ring.NewSoftwareDoorbell(func(value uint64) {
		doorbells = append(binary.NativeEndian.AppendUint64(doorbells, value), r.Record[:4]...)
	})
	writer, repeat255 := subject.SendWriter(r.Ring, rc), func(name string) []hw.SendWR { return slices.Repeat([]hw.SendWR{sends[name]}, 255) }
	for range 0xff00 / 255 {
		writer.Post(repeat255("send"), 0)
	}
	assert.Equal(t, "doorbells for batches of 255 WQEs", len(doorbells)/12, 0xff00/255)
	doorbells = nil
	writer.Post(slices.Concat(repeat255("send"), repeat255("write"), repeat255("read")[:1]), 0)
	assert.Equal(t, "doorbells", doorbells, formattest.LoadVectors(t)["long-batch"])
}

func TestSendRingIsAfterReceiveRingInBuffer(t *testing.T) {
	recv := subject.RecvGeometry(1, 1)
	assert.Equal(t, "the smallest receive ring", recv, format.Geometry{Slots: 1, Stride: 64})
	sendAt, recvAt := subject.RingOffsets(subject.Geometry, recv)
	assert.Equal(t, "offsets", []int{sendAt, recvAt}, []int{0x100, 0})
}

func TestAddressVectorSupports32GIDsPerPort(t *testing.T) {
	to := formattest.NewGlobalAddress()
	to.GIDIndex = 31
	av := assert.Must(subject.EncodeAV(&to))(t)
	assert.Equal(t, "the last index of port 2", memutil.Bytes(av[:])[9], 63)
	to.GIDIndex = 32
	assert.Error(t, assert.Err(subject.EncodeAV(&to)), hw.ErrLimit, "indexes 0 to 31")
}

// decodeCQE decodes cqe, and checks that the reader sets its owner bit.
func decodeCQE(t *testing.T, cqe []byte) hw.Completion {
	t.Helper()
	q := subject.NewCQ(32)
	copy(q.Buf, cqe)
	c := q.Read()[0]
	assert.Equal(t, "owner byte after Read", q.Buf[31], 0x80)
	return c
}

func TestSourceQPNExcludesChecksumByte(t *testing.T) {
	ref := formattest.LoadVectors(t)
	for _, name := range []string{"csum-ip", "csum-both"} {
		assert.Equal(t, name, decodeCQE(t, ref[name]).SrcQPN, formattest.PeerQPN)
	}
}

func TestNDISChecksumsNeverReportFailure(t *testing.T) {
	ref := formattest.LoadVectors(t)
	for name, expected := range map[string]uint8{
		"datagram-received": 0, "csum-none": 0, "csum-ip": 0x20, "csum-low-byte": 0x20, "csum-both": 0x38, "recv-error-stale-fields": 0,
	} {
		c := decodeCQE(t, ref[name])
		assert.Equal(t, name, []any{c.NDISChecksums(), c.CsumOK()}, []any{expected, expected == 0x38})
	}
}

func FuzzSendReader(f *testing.F) { subject.FuzzSendReader(f) }
func FuzzRecvReader(f *testing.F) { subject.FuzzRecvReader(f) }
func FuzzCQReader(f *testing.F)   { subject.FuzzCQReader(f) }
