package mlx5_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const sendBlocks = 32

var subject = formattest.Subject{Format: mlx5.Format{}, Geometry: format.Geometry{Slots: sendBlocks, Stride: 64}, CQESize: 64}

func TestSendBatchRoundTrip(t *testing.T)                 { subject.TestBatches(t) }
func TestSendGeometryRejectsOversizedQueues(t *testing.T) { subject.TestLimits(t) }

func TestDoorbellIsFirst8BytesOfLastWQE(t *testing.T) {
	r, sends := subject.NewSendRing(format.SendQueue{Type: hw.RC}), subject.Sends()
	r.Post(sends["inline-200"], sends["send"]) // four blocks, and one
	assert.Equal(t, "after a one-block WQE", r.Register, []byte{0, 0, 4, 0x0a, 0xab, 0xcd, 0xef, 2})
	r.Post(sends["send"], sends["inline-200"])
	assert.Equal(t, "after a multi-block WQE", r.Register, []byte{0, 0, 6, 0x08, 0xab, 0xcd, 0xef, 15})
	assert.Equal(t, "the record", r.Record[:4], []byte{0, 0, 0, 10})
}

func TestOnlyGSIWritesPKeyIndex(t *testing.T) {
	wr := subject.Sends()["datagram"]
	wr.Dest.PKeyIndex = 3
	for typ, expected := range map[hw.QPType]byte{hw.UD: 0, hw.GSI: 3} {
		r := subject.NewSendRing(format.SendQueue{Type: typ})
		r.Post(wr)
		assert.Equal(t, "the word after the Q_Key", r.Buf[20:24], []byte{0, 0, 0, expected})
	}
}

func FuzzSendReader(f *testing.F) { subject.FuzzSendReader(f) }
func FuzzRecvReader(f *testing.F) { subject.FuzzRecvReader(f) }
func FuzzCQReader(f *testing.F)   { subject.FuzzCQReader(f) }
