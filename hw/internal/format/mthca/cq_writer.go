package mthca

import (
	"math"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
)

type cqWriter struct{ format.CQProducer[cqe] }

// CQWriter returns the device side of a completion ring.
func (Format) CQWriter(r format.Ring) format.CQWriter {
	return &cqWriter{format.NewCQProducer[cqe](r, math.MaxUint32, cqeOwner)}
}

func (w *cqWriter) Write(completions []hw.Completion, metadata []format.RxMetadata) {
	for i := len(completions) - 1; ; i-- {
		e, _ := w.Entry(i)
		c := &completions[i]
		e.cqeBody = cqeBody{}
		e.qpn.Set(uint32(c.QPN))
		e.byteCount.Set(c.Len)
		e.offset.Set(uint32(c.ID) &^ tagPassBit)
		last := uint32(wire.SendOnly) << 24
		if !format.IsFastPathRecv(c) {
			last = e.encode(c, &metadata[i])
		}
		if i == 0 {
			w.Advance(len(completions))
			e.last.StoreRelease(last)
			return
		}
		e.last.StoreRelaxed(last)
	}
}

// encode writes the fields that depend on the CQE's opcode, and returns the CQE's last word.
func (e *cqe) encode(c *hw.Completion, metadata *format.RxMetadata) (last uint32) {
	switch {
	case c.Status != hw.Success:
		if e.imm.Set(uint32(format.EncodeSyndrome(c.Status)) << 24); c.Op.IsRecv() {
			return opcodeRecvError << 24
		}
		return opcodeSendError << 24
	case !c.Op.IsRecv():
		return uint32(format.EncodeOpcode(c.Op))<<24 | cqeSend
	case c.Flags.Has(format.HasRxMetadata):
		e.encodeRxMetadata(c, metadata)
	}
	switch e.imm.Set(c.Imm); {
	case c.Op == hw.OpRecvWriteImm:
		return uint32(wire.WriteOnlyImm) << 24
	case c.Flags.Has(hw.HasImm):
		return uint32(wire.SendOnlyImm) << 24
	default:
		e.imm.Set(uint32(c.PKeyIndex) << 16)
		return uint32(wire.SendOnly) << 24
	}
}

func (e *cqe) encodeRxMetadata(c *hw.Completion, metadata *format.RxMetadata) {
	sum := uint32(metadata.Checksums.Sum)
	e.eeContext.Set(sum >> 8 << 24)
	e.source.Set(sum<<24 | uint32(c.SrcQPN))
	e.slIPOK = c.SL<<4 | uint8(format.MaskIf(metadata.Checksums.IPGood, cqeIPGood))
	e.gMLPath = uint8(format.MaskIf(c.GRH(), cqeGRH))
	e.slid.Set(uint16(c.SLID))
}

func (w *cqWriter) Arm(doorbell uint64) (solicitedOnly, hasUnread bool) {
	command, counter := format.DecodeDoorbell(doorbell)
	return command>>24&3 == armSolicited, w.HasUnreadCQEs(counter)
}
