package mthca

import (
	"math"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/ring"
)

type cqReader struct {
	format.CQConsumer[cqe]
	armRecord *ring.Word64
	cqn       uint32
}

// CQReader returns the driver side of a completion ring.
func (Format) CQReader(r format.Ring) format.CQReader {
	initRecord(r.Record, r.Num, recordCQ)
	initRecord(r.Record[recordSize:], r.Num, recordArm)
	return &cqReader{CQConsumer: format.NewCQConsumer[cqe](r, math.MaxUint32), armRecord: ring.At64(r.Record[recordSize:]), cqn: r.Num & format.Mask24}
}

// Read also sets the owner bit of each CQE, which returns it to the device. The release
// store to the consumer record orders those writes.
func (r *cqReader) Read(dst []hw.Completion) (n int) {
	for ; n < len(dst); n++ {
		e, _ := r.Entry(n)
		last := e.last.LoadAcquire()
		if last&cqeOwner != 0 {
			break
		}
		r.Doorbell.Acquire()
		c := &dst[n]
		*c = hw.Completion{}
		c.ID, c.Op, c.QPN, c.Len = uint64(e.offset.Get()), hw.OpRecv, hw.QPN(e.qpn.Get()&format.Mask24), e.byteCount.Get()
		// Fast path: a receive without flags or a source address needs no more decoding.
		if last != uint32(wire.SendOnly)<<24 || e.source != 0 || e.slid != 0 {
			e.decode(last, c)
		}
		e.last.StoreRelaxed(cqeOwner)
	}
	if n > 0 {
		r.Consume(n)
	}
	return n
}

// decode sets the fields of c that depend on the CQE's opcode.
func (e *cqe) decode(last uint32, c *hw.Completion) {
	opcode := last >> 24
	if opcode == opcodeSendError || opcode != opcodeRecvError && last&cqeSend != 0 {
		c.Op = hw.OpSend
	}
	switch packet := wire.Opcode(opcode & 0x1f); {
	case opcode >= opcodeRecvError:
		c.Len, c.Status = 0, format.DecodeSyndrome(uint8(e.imm.Get()>>24))
		return
	case c.Op == hw.OpSend:
		return
	case packet == wire.SendLastImm || packet == wire.SendOnlyImm:
		c.Flags, c.Imm = hw.HasImm, e.imm.Get()
	case packet == wire.WriteLastImm || packet == wire.WriteOnlyImm:
		c.Op, c.Flags, c.Imm = hw.OpRecvWriteImm, hw.HasImm, e.imm.Get()
	default:
		c.PKeyIndex = uint16(e.imm.Get() >> 16)
	}

	c.SrcQPN, c.SL, c.SLID = hw.QPN(e.source.Get()&format.Mask24), e.slIPOK>>4, hw.LID(e.slid.Get())
	if e.gMLPath&cqeGRH != 0 {
		c.Flags |= hw.HasGRH
	}
	// The CQE distinguishes neither TCP from UDP, nor a wrong checksum from an unchecked one.
	if e.slIPOK&cqeIPGood != 0 {
		c.Flags |= hw.IPCsumOK
		if checksum := e.eeContext.Get()>>24<<8 | e.source.Get()>>24; checksum == 0xffff {
			c.Flags |= hw.L4CsumOK
		}
	}
}

// Arm rings the arm doorbell. The sequence number starts at 1.
func (r *cqReader) Arm(solicitedOnly bool) {
	sequence, command := (r.EventCount+1)%4, uint32(armAny)
	if solicitedOnly {
		command = armSolicited
	}
	r.armRecord.Store(format.EncodeDoorbell(r.Counter, encodeRecordID(r.cqn, recordArm)|sequence<<3|command))
	r.Doorbell.Ring(format.EncodeDoorbell(sequence<<28|command<<24|r.cqn, r.Counter))
}
