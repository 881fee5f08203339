package formattest

import (
	"encoding/binary"
	"slices"
	"strconv"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A CQE is a completion as the driver decodes it, except for ID, QPN and Len.
type CQE struct {
	hw.Completion
	// RxMetadata is the device-side input that produces the CQE.
	format.RxMetadata
	// HardwareOnly is set if the software HCA never writes this CQE.
	HardwareOnly bool
}

// AllCsumsOK are the flags of a packet whose IP and L4 checksums were both verified.
const AllCsumsOK = hw.IPCsumOK | hw.L4CsumOK

// NewDatagramCQE returns the CQE of a datagram from the peer.
func NewDatagramCQE(flags hw.CompletionFlags, checksums checksum.Result) CQE {
	return CQE{
		Op: hw.OpRecv, SrcQPN: PeerQPN, SLID: LID, SL: SL, Flags: flags,
		Checksums: checksums,
	}
}

// NewHardwareCQE returns the CQE of a datagram, marked HardwareOnly.
func NewHardwareCQE(flags hw.CompletionFlags) CQE {
	c := NewDatagramCQE(flags, checksum.Result{})
	c.HardwareOnly = true
	return c
}

// CQEs returns the CQEs that every Reference has, by name.
func (s Subject) CQEs() map[string]CQE {
	partition := NewDatagramCQE(0, checksum.Result{})
	partition.PKeyIndex = 0x45
	all := map[string]CQE{
		"datagram-received": NewDatagramCQE(0, checksum.Result{}),
		"grh":               NewDatagramCQE(hw.HasGRH, checksum.Result{}),
		"partition":         partition,
		"csum-none":         NewDatagramCQE(0, checksum.Result{IPv4: true, TCP: true, Sum: 0xffff}),
		"csum-ip":           NewDatagramCQE(hw.IPCsumOK, checksum.Result{IPv4: true, IPGood: true, TCP: true, Sum: 0xff34}),
		"csum-both":         NewDatagramCQE(AllCsumsOK, checksum.Result{IPv4: true, IPGood: true, TCP: true, Sum: 0xffff}),
	}
	for name, c := range map[string]hw.Completion{
		"sent":           {Op: hw.OpSend},
		"read-completed": {Op: hw.OpRead},
		"received":       {Op: hw.OpRecv},
		"received-imm":   {Op: hw.OpRecv, Flags: hw.HasImm, Imm: Imm},
		"written-imm":    {Op: hw.OpRecvWriteImm, Flags: hw.HasImm, Imm: Imm},
		"invalidated":    {Op: hw.OpRecv, Flags: hw.Invalidated, Imm: RKey},

		"recv-error":          {Op: hw.OpRecv, Status: hw.Flushed},
		"LOCAL_LENGTH":        {Status: hw.LocalLengthError},
		"LOCAL_QP_OP":         {Status: hw.LocalQPOperationError},
		"LOCAL_PROT":          {Status: hw.LocalProtectionError},
		"WR_FLUSH":            {Status: hw.Flushed},
		"MW_BIND":             {Status: hw.WindowBindError},
		"BAD_RESP":            {Status: hw.BadResponse},
		"LOCAL_ACCESS":        {Status: hw.LocalAccessError},
		"REMOTE_INVAL_REQ":    {Status: hw.RemoteInvalidRequest},
		"REMOTE_ACCESS":       {Status: hw.RemoteAccessError},
		"REMOTE_OP":           {Status: hw.RemoteOperationError},
		"TRANSPORT_RETRY_EXC": {Status: hw.RetryExceeded},
		"RNR_RETRY_EXC":       {Status: hw.RNRRetryExceeded},
		"REMOTE_ABORTED":      {Status: hw.RemoteAbort},
	} {
		if c.Flags != hw.Invalidated || !s.Limits().UnsupportedCaps.Has(hw.CapInvalidate) {
			all[name] = CQE{Completion: c}
		}
	}
	return all
}

// A CQ is both sides of a completion ring of four slots.
type CQ struct {
	Ring
	size   int
	writer format.CQWriter
	reader format.CQReader
}

// NewCQ returns an empty CQ with slots of stride bytes.
func (s Subject) NewCQ(stride int) CQ {
	r := NewRing(format.Geometry{Slots: 4, Stride: stride}, CQN)
	return CQ{r, s.CQESize, s.CQWriter(r.Ring), s.CQReader(r.Ring)}
}

// Entry returns the CQE for counter: the last bytes of its slot.
func (q CQ) Entry(counter int) []byte { return q.Slot(counter)[q.Stride-q.size:] }

// Read consumes and returns all completions in the ring.
func (q CQ) Read() []hw.Completion {
	actual := make([]hw.Completion, 2*q.Slots)
	return actual[:q.reader.Read(actual)]
}

// toCompletion returns c with the ID, QPN and Len that all test CQEs share.
func (c CQE) toCompletion() hw.Completion {
	if c.ID, c.QPN = Tag, QPN; c.Status == hw.Success {
		c.Len = Length
	}
	return c.Completion
}

// write writes c n times through the device side.
func (q CQ) write(c CQE, n int) {
	if c.Flags &^= AllCsumsOK; c.SrcQPN != 0 {
		c.Flags |= format.HasRxMetadata
	}
	q.writer.Write(slices.Repeat([]hw.Completion{c.toCompletion()}, n), slices.Repeat([]format.RxMetadata{c.RxMetadata}, n))
}

// TestCQEs compares the device side's output with ref, and checks that the driver side decodes ref.
func (s Subject) TestCQEs(t *testing.T, ref Reference, cqes map[string]CQE, stride int) {
	for name, c := range cqes {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, "size of the reference", len(ref[name]), s.CQESize)
			if q := s.NewCQ(stride); !c.HardwareOnly {
				q.write(c, 2)
				ref.Expect(t, name, q.Entry(0))
				ref.Expect(t, name, q.Entry(1))
			}
			q := s.NewCQ(stride)
			copy(q.Entry(0), ref[name])
			if !c.Op.IsRecv() {
				c.Op = hw.OpSend // CQReader reports every send queue operation as OpSend.
			}
			assert.Equal(t, "decoded", q.Read(), []hw.Completion{c.toCompletion()})
		})
	}
}

var received = CQE{Op: hw.OpRecv}

// TestOwnership checks the owner bit over several passes of a completion ring.
func (s Subject) TestOwnership(t *testing.T, ref Reference, stride int) {
	q := s.NewCQ(stride)
	for slot := range q.Slots {
		ref.Expect(t, "unused", q.Entry(slot))
	}
	for batch := range 8 {
		assert.Equal(t, "entries from an earlier pass", len(q.Read()), 0)
		q.write(received, 3)
		for i := 3 * batch; i < 3*batch+3; i++ {
			ref.Expect(t, []string{"received", "received-odd-pass"}[i/q.Slots%2], q.Entry(i))
		}
		assert.Equal(t, "entries", q.Read(), slices.Repeat([]hw.Completion{received.toCompletion()}, 3))
		if batch == 0 {
			ref.Expect(t, "record/cq", q.Record)
		}
	}
}

// TestArming arms a CQ after three entries, and again after an event.
func (s Subject) TestArming(t *testing.T, ref Reference) {
	q := s.NewCQ(s.CQESize)
	q.write(received, 3)
	q.Read()
	for _, name := range []string{"arm", "arm-solicited"} {
		isSecondArm := name == "arm-solicited"
		q.reader.Arm(isSecondArm)
		ref.Expect(t, "doorbell/"+name, q.Register)
		ref.Expect(t, "record/"+name, q.Record)

		solicitedOnly, hasUnread := q.writer.Arm(binary.NativeEndian.Uint64(ref["doorbell/"+name]))
		assert.Equal(t, "solicitedOnly and hasUnread", []bool{solicitedOnly, hasUnread}, []bool{isSecondArm, isSecondArm})
		q.write(received, 1)
		q.reader.RecordEvent()
	}
}

// TestRings runs the receive ring and CQ tests. It tests CQs with each of strides, using
// the common CQEs and the format-specific ones in extraCQEs.
func (s Subject) TestRings(t *testing.T, ref Reference, extraCQEs map[string]CQE, strides ...int) {
	t.Run("receive", func(t *testing.T) { s.TestReceives(t, ref) })
	t.Run("SRQ", func(t *testing.T) { s.TestSRQ(t, ref) })
	t.Run("arming", func(t *testing.T) { s.TestArming(t, ref) })
	for _, stride := range strides {
		t.Run("CQ stride "+strconv.Itoa(stride), func(t *testing.T) {
			s.TestOwnership(t, ref, stride)
			s.TestCQEs(t, ref, s.CQEs(), stride)
			s.TestCQEs(t, ref, extraCQEs, stride)
		})
	}
}
