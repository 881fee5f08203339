package mlx4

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
		last := uint8(e.last.LoadAcquire())
		if uint32(last&cqeOwner) != format.MaskIf(isOddPass, cqeOwner) {
			break
		}
		r.Doorbell.Acquire()
		c := &dst[n]
		*c = hw.Completion{}
		c.ID, c.Op, c.QPN, c.Len = uint64(e.index.Get()), hw.OpRecv, hw.QPN(e.qpn.Get()&format.Mask24), e.byteCount.Get()
		// Fast path: a receive without flags or a source address needs no more decoding.
		if last &^= cqeOwner; last != opcodeRecv || e.source != 0 || e.slid != 0 {
			e.decode(last, c)
		}
	}
	if n > 0 {
		r.Consume(n)
	}
	return n
}

// decode sets the fields of c that depend on the CQE's opcode.
func (e *cqe) decode(last uint8, c *hw.Completion) {
	if last&cqeSend != 0 {
		c.Op = hw.OpSend
	}
	switch opcode := last & opcodeMask; {
	case opcode == opcodeError:
		c.Len, c.Status = 0, format.DecodeSyndrome(uint8(e.checksum.Get()))
		return
	case c.Op == hw.OpSend:
		return
	case opcode == opcodeRecv:
		c.PKeyIndex = uint16(e.imm.Get() & 0x7f)
	case opcode == opcodeRecvImm:
		c.Flags, c.Imm = hw.HasImm, e.imm.Get()
	case opcode == opcodeRecvWriteImm:
		c.Op, c.Flags, c.Imm = hw.OpRecvWriteImm, hw.HasImm, e.imm.Get()
	case opcode == opcodeRecvInvalidate:
		c.Flags, c.Imm = hw.Invalidated, e.imm.Get()
	default:
		c.Len, c.Status = 0, hw.GeneralError
		return
	}

	source := e.source.Get()
	c.SrcQPN, c.SL, c.SLID = hw.QPN(source&format.Mask24), uint8(e.slVID.Get()>>12), hw.LID(e.slid.Get())
	if e.qpn.Get()&cqeTagged != 0 {
		c.SL >>= 1
	}
	if source&sourceGRH != 0 {
		c.Flags |= hw.HasGRH
	}
	c.Flags |= e.decodeChecksums()
}

// decodeChecksums follows the Linux driver. Adapters that implement statusL4Good set it
// for IPv6 too. On older adapters, the checksum field decides.
func (e *cqe) decodeChecksums() hw.CompletionFlags {
	status := e.status.Get()
	ipGood := status&statusIPGood != 0
	switch {
	case status&statusL4Good != 0 && (ipGood || status&statusIPv6 != 0),
		ipGood && status&(statusTCP|statusUDP) != 0 && e.checksum == 0xffff:
		return hw.IPCsumOK | hw.L4CsumOK
	case ipGood:
		return hw.IPCsumOK
	default:
		return 0
	}
}

// Arm rings the arm doorbell. The sequence number starts at 1.
func (r *cqReader) Arm(solicitedOnly bool) {
	command, counter := (r.EventCount+1)%4<<28, r.Counter&format.Mask24
	if solicitedOnly {
		command |= armSolicited
	} else {
		command |= armAny
	}
	r.armRecord.StoreRelease(command | counter)
	r.Doorbell.Ring(format.EncodeDoorbell(command|r.cqn&format.Mask24, counter))
}
