package mlx4

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

type cqWriter struct{ format.CQProducer[cqe] }

// CQWriter returns the device side of a completion ring.
func (Format) CQWriter(r format.Ring) format.CQWriter {
	return &cqWriter{format.NewCQProducer[cqe](r, format.Mask24, cqeOwner)}
}

func (w *cqWriter) Write(completions []hw.Completion, metadata []format.RxMetadata) {
	for i := len(completions) - 1; ; i-- {
		e, isOddPass := w.Entry(i)
		c := &completions[i]
		e.cqeBody = cqeBody{}
		e.qpn.Set(uint32(c.QPN))
		e.byteCount.Set(c.Len)
		e.index.Set(uint16(c.ID))
		last := uint32(opcodeRecv)
		if !format.IsFastPathRecv(c) {
			last = e.encode(c, &metadata[i])
		}
		if last |= format.MaskIf(isOddPass, cqeOwner); i == 0 {
			w.Advance(len(completions))
			e.last.StoreRelease(last)
			return
		}
		e.last.StoreRelaxed(last)
	}
}

// encode writes the fields that depend on the CQE's opcode, and returns the CQE's last
// byte without the owner bit.
func (e *cqe) encode(c *hw.Completion, metadata *format.RxMetadata) (last uint32) {
	if !c.Op.IsRecv() {
		last = cqeSend
	}
	switch {
	case c.Status != hw.Success:
		e.checksum.Set(uint16(format.EncodeSyndrome(c.Status)))
		return last | opcodeError
	case last == cqeSend:
		return last | uint32(format.EncodeOpcode(c.Op))
	case c.Flags.Has(format.HasRxMetadata):
		e.encodeRxMetadata(c, metadata)
	}
	switch e.imm.Set(c.Imm); {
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

func (e *cqe) encodeRxMetadata(c *hw.Completion, metadata *format.RxMetadata) {
	e.source.Set(format.MaskIf(c.GRH(), sourceGRH) | uint32(c.SrcQPN))
	e.slid.Set(uint16(c.SLID))
	if e.slVID.Set(uint16(c.SL) << 12); metadata.VLAN.Tagged {
		e.qpn.Set(cqeTagged | uint32(c.QPN))
		e.slVID.Set(metadata.VLAN.TCI())
	}
	sums, bit := metadata.Checksums, format.MaskIf
	e.checksum.Set(sums.Sum)
	e.status.Set(bit(sums.IPv4, statusIPv4) | bit(sums.IPv6, statusIPv6) | bit(sums.Options, statusOptions) |
		bit(sums.Fragment, statusFragment) | bit(sums.TCP, statusTCP) | bit(sums.UDP, statusUDP) |
		bit(sums.IPGood, statusIPGood) | bit(sums.L4Good(), statusL4Good))
}

func (w *cqWriter) Arm(doorbell uint64) (solicitedOnly, hasUnread bool) {
	command, counter := format.DecodeDoorbell(doorbell)
	return command&armSolicited != 0, w.HasUnreadCQEs(counter)
}
