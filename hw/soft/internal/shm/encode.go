package shm

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/memutil"
)

// maxInRingBytes is the longest data that is copied into the ring although it could go by
// reference. Up to this length, the second copy costs less than the indirection.
const maxInRingBytes = 256

// encodePacket writes as much of r to buffer as fits in one packet. It returns the packet's
// size and the bytes of the message that it covers. size is 0 if r's memory faulted.
func (c *conn) encodePacket(s *session, buffer []byte, r *hca.Request) (size int, length uint32) {
	var flags packetFlags
	size, length = packetHeaderSize, r.Length-c.offset
	if r.Flags&hw.Solicited != 0 {
		flags = solicited
	}
	if c.offset > 0 {
		flags |= continues
	}
	if c.qp.Type == hw.UD {
		size += c.encodeDatagram(buffer[size:], r, &flags)
	}
	if r.Op != hw.OpSend {
		size += encodeOperation(buffer[size:], r, c.offset)
	}

	var sge hca.ResolvedSGE
	if length > maxInRingBytes && c.qp.Type != hw.UD && !r.Op.IsReadOrAtomic() {
		sge = r.SGEAt(c.offset)
	}
	switch {
	case len(sge.Mem) > maxInRingBytes && s.shareRegion(sge.Region) && sge.Region.IsShared(sge.Mem):
		flags |= byReference
		length = uint32(min(len(sge.Mem), maxBatchBytes))
		encodeReference(buffer[size:], memutil.Addr(sge.Mem), sge.Region.Key)
		size += referenceSize
	case !r.Op.IsAtomic():
		length = min(length, uint32(len(buffer)-size))
		if len(sge.Mem) > 0 && len(sge.Mem) <= maxInRingBytes && length > maxShortListBytes {
			length = uint32(len(sge.Mem)) // The SGE after this short one may go by reference.
		}
		ok := true
		if data := buffer[size:][:length]; c.qp.Type == hw.UD {
			ok = c.qp.PutDatagram(data, r)
		} else if r.Op != hw.OpRead {
			ok = r.Gather(data, c.offset)
		}
		if !ok {
			return 0, 0
		}
		size += paddedSize(length)
	}

	if c.offset+length < r.Length {
		flags |= unfinished
	}
	newPacketHeader(r.Op, flags, length).put(buffer)
	return size, length
}

func encodeReference(b []byte, addr uint64, key hw.Key) {
	le.PutUint64(b, addr)
	le.PutUint32(b[8:], uint32(key))
}

// maxShortListBytes is the maximum length of an SGE list that has only short SGEs.
const maxShortListBytes = maxInRingBytes * format.MaxSegments

// encodeOperation writes the immediate, target and operands parts that r's opcode requires.
func encodeOperation(b []byte, r *hca.Request, offset uint32) (size int) {
	if hasImmediate(r.Op) {
		le.PutUint64(b, uint64(r.Length)<<32|uint64(r.Imm))
		size = immediateSize
	}
	if r.Op.IsSend() {
		return size
	}
	le.PutUint64(b[size:], r.Remote.Addr+uint64(offset))
	le.PutUint64(b[size+8:], uint64(r.Length-offset)<<32|uint64(r.Remote.RKey))
	size += targetSize
	if r.Op.IsAtomic() {
		le.PutUint64(b[size:], r.Operand)
		le.PutUint64(b[size+8:], r.Compare)
		size += operandsSize
	}
	return size
}

// findResponseBuffer returns the part of a read or atomic packet that the responder fills.
func findResponseBuffer(packet []byte, op hw.Opcode, length uint32) []byte {
	if op.IsAtomic() {
		length = 8
	}
	return packet[packetHeaderSize+targetSize:][:length]
}

func (c *conn) encodeDatagram(b []byte, r *hca.Request, flags *packetFlags) (size int) {
	le.PutUint64(b, uint64(r.Dest.SL)<<32|uint64(c.qp.QKeyFor(r)))
	if !r.Dest.Global {
		return datagramSize
	}
	packetSize := wireutil.RequestOpcode(hw.UD, r.Op, true, true).PacketSize(int(r.Length))
	grh := wire.GRH{
		TrafficClass: r.Dest.TrafficClass,
		FlowLabel:    r.Dest.FlowLabel,
		PayloadLen:   uint16(packetSize),
		HopLimit:     r.Dest.HopLimit,
		SGID:         c.link.gid,
		DGID:         r.Dest.DGID,
	}
	grh.Put(b[datagramSize:])
	*flags |= hasGRH
	return datagramSize + hw.GRHSize
}
