package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

type cqWriter struct{ format.CQProducer[cqe] }

// CQWriter returns the device side of a completion ring.
func (Format) CQWriter(r format.Ring) format.CQWriter {
	return &cqWriter{format.NewCQProducer[cqe](r, format.Mask24, opcodeInvalid<<4)}
}

func (w *cqWriter) Write(completions []hw.Completion, metadata []format.RxMetadata) {
	for i := len(completions) - 1; ; i-- {
		e, isOddPass := w.Entry(i)
		c := &completions[i]
		e.cqeBody = cqeBody{}
		e.byteCount.Set(c.Len)
		e.qpn.Set(uint32(c.QPN))
		last := uint32(c.ID)<<16 | opcodeRecv<<4
		if !format.IsFastPathRecv(c) {
			last = uint32(c.ID)<<16 | e.encode(c, &metadata[i])<<4
		}
		if last |= format.MaskIf(isOddPass, ownerBit); i == 0 {
			w.Advance(len(completions))
			e.last.StoreRelease(last)
			return
		}
		e.last.StoreRelaxed(last)
	}
}

// encode writes the fields that depend on the CQE's opcode, and returns the opcode.
func (e *cqe) encode(c *hw.Completion, metadata *format.RxMetadata) (opcode uint32) {
	switch {
	case c.Status != hw.Success:
		if e.syndrome = format.EncodeSyndrome(c.Status); c.Op.IsRecv() {
			return opcodeRecvError
		}
		return opcodeSendError
	case c.Op.IsRecv():
		if c.Flags.Has(format.HasRxMetadata) {
			e.encodeRxMetadata(c, metadata)
		}
		return e.encodeRecv(c)
	default:
		e.qpn.Set(uint32(format.EncodeOpcode(c.Op))<<24 | uint32(c.QPN))
		return opcodeSend
	}
}

func (e *cqe) encodeRxMetadata(c *hw.Completion, metadata *format.RxMetadata) {
	source := uint32(c.SL)<<24 | uint32(c.SrcQPN)
	if c.GRH() {
		source |= 1 << 28
	}
	e.source.Set(source)
	e.slid.Set(uint16(c.SLID))
	switch sums := metadata.Checksums; {
	case sums.IPv6:
		e.headers, e.checks = headerIPv6, checkL3
	case sums.IPGood:
		e.headers, e.checks = headerIPv4, checkL3
	case sums.IPv4:
		e.headers = headerIPv4
	}
	if metadata.Checksums.L4Good() {
		e.checks |= checkL4
	}
}

func (e *cqe) encodeRecv(c *hw.Completion) (opcode uint32) {
	e.imm.Set(c.Imm)
	switch {
	case c.Op == hw.OpRecvWriteImm:
		return opcodeRecvWriteImm
	case c.Flags.Has(hw.HasImm):
		return opcodeRecvImm
	case c.Flags.Has(hw.Invalidated):
		return opcodeRecvInvalidate
	default:
		e.imm.Set(uint32(c.PKeyIndex))
		return opcodeRecv
	}
}

func (w *cqWriter) Arm(doorbell uint64) (solicitedOnly, hasUnread bool) {
	word, _ := format.DecodeDoorbell(doorbell)
	return word&armSolicited != 0, w.HasUnreadCQEs(word)
}
