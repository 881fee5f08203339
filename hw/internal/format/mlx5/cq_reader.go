package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

type cqReader struct {
	format.CQConsumer[cqe]
	armRecord *format.Word
	cqn       uint32
}

// CQReader returns the driver side of a completion ring.
func (Format) CQReader(r format.Ring) format.CQReader {
	return &cqReader{CQConsumer: format.NewCQConsumer[cqe](r, format.Mask24), armRecord: format.WordAt(r.Record[4:]), cqn: r.Num}
}

func (r *cqReader) Read(dst []hw.Completion) (n int) {
	for ; n < len(dst); n++ {
		e, isOddPass := r.Entry(n)
		last := e.last.LoadAcquire()
		if last&ownerBit != format.MaskIf(isOddPass, ownerBit) || last&opcodeMask == opcodeInvalid<<4 {
			break
		}
		r.Doorbell.Acquire()
		c := &dst[n]
		*c = hw.Completion{}
		c.ID, c.Op, c.QPN, c.Len = uint64(last>>16), hw.OpRecv, hw.QPN(e.qpn.Get()&format.Mask24), e.byteCount.Get()
		// Fast path: a receive without flags or a source address needs no more decoding.
		if last&(opcodeMask|formatMask) != opcodeRecv<<4 || e.source != 0 || e.slid != 0 {
			e.decode(uint8(last), c)
		}
	}
	if n > 0 {
		r.Consume(n)
	}
	return n
}

// decode sets the fields of c that depend on the CQE's opcode.
func (e *cqe) decode(last uint8, c *hw.Completion) {
	switch last & (opcodeMask | formatMask) {
	case opcodeRecv << 4:
		c.PKeyIndex = uint16(e.imm.Get())
	case opcodeRecvImm << 4:
		c.Flags, c.Imm = hw.HasImm, e.imm.Get()
	case opcodeRecvWriteImm << 4:
		c.Op, c.Flags, c.Imm = hw.OpRecvWriteImm, hw.HasImm, e.imm.Get()
	case opcodeRecvInvalidate << 4:
		c.Flags, c.Imm = hw.Invalidated, e.imm.Get()
	case opcodeSend << 4:
		c.Op = hw.OpSend
		return
	default:
		e.decodeError(last, c)
		return
	}

	source := e.source.Get()
	c.SrcQPN, c.SL, c.SLID = hw.QPN(source&format.Mask24), uint8(source>>24&0xf), hw.LID(e.slid.Get())
	if source&sourceGRH != 0 {
		c.Flags |= hw.HasGRH
	}
	if e.checks&checkL3 != 0 && e.headers&headerL3 == headerIPv4 {
		c.Flags |= hw.IPCsumOK
		if e.checks&checkL4 != 0 {
			c.Flags |= hw.L4CsumOK
		}
	}
}

// decodeError decodes an error CQE. A CQE in a format that the driver never enables
// decodes as hw.GeneralError.
func (e *cqe) decodeError(last uint8, c *hw.Completion) {
	opcode := last >> 4
	c.Len, c.Status = 0, hw.GeneralError
	if opcode == opcodeSend || opcode == opcodeSendError {
		c.Op = hw.OpSend
	}
	if last&formatMask == 0 && (opcode == opcodeSendError || opcode == opcodeRecvError) {
		c.Status = format.DecodeSyndrome(e.syndrome)
	}
}

func (r *cqReader) Arm(solicitedOnly bool) {
	word := r.EventCount%4<<28 | r.Counter&format.Mask24
	if solicitedOnly {
		word |= armSolicited
	}
	r.armRecord.StoreRelease(word)
	r.Doorbell.Ring(format.EncodeDoorbell(word, r.cqn))
}
