package mlx4

import (
	"encoding/binary"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// The special QPs use the MLX transport, on which the driver builds the headers.
// The headers are inline data before the payload, and an empty inline segment after
// the payload reserves the ICRC. An MLX segment replaces the control segment:
//
//	0   owner<<31 | opcode
//	4   Ethernet: priority<<13
//	7   units
//	8   flags; on Ethernet, ORed with the first two bytes of the destination MAC <<16
//	12  DLID<<16, or the rest of that MAC
const (
	mlxLoopback = 1 << 0
	mlxSLR      = 1 << 16 // the SLID is permissive
	mlxVL15     = 1 << 17

	// maxHeaderSize is the size of the largest headers: RoCEv2 over IPv6 with a VLAN tag
	// and immediate data.
	maxHeaderSize = wire.MaxEnvelopeSize + wire.BTHSize + wire.DETHSize + wire.ImmSize
)

// encodeMLXFields returns the header fields that an MLX segment duplicates, as bits of its
// two 64-bit halves. It includes priority even for an untagged frame.
func encodeMLXFields(e *wire.Envelope, priority uint8) (first, second uint64) {
	if e.Framing != wire.InfiniBand {
		mac := e.Ethernet.Dst
		second = uint64(binary.BigEndian.Uint16(mac[:]))<<48 | uint64(binary.BigEndian.Uint32(mac[2:]))
		if mac == e.Ethernet.Src && mac != (hw.MAC{}) {
			second |= mlxLoopback << 32
		}
		return uint64(priority) << 29, second
	}
	flags := uint64(e.LRH.SL) << 8
	if e.LRH.VL == wire.ManagementVL {
		flags |= mlxVL15
	}
	if e.LRH.DLID == ibproto.PermissiveLID {
		flags |= mlxSLR
	}
	return 0, flags<<32 | uint64(e.LRH.DLID)<<16
}

// buildFrame returns the headers for the work request wr of a special QP.
func buildFrame(wr *hw.SendWR, t hw.QPType, from *format.SourceAddress, to *format.Dest, psn hw.PSN) (wire.Frame, error) {
	d := wire.Datagram{
		Framing: from.Framing, Port: &from.Port, PKeyIndex: int(wr.Dest.PKeyIndex),
		Path: to.Path, Ethernet: wire.Ethernet{Dst: to.DMAC, VLAN: to.VLAN},
		SrcQPN: hw.GSIQPN, DestQPN: wr.Dest.QPN, QKey: wr.Dest.QKey, OwnQKey: from.QKey, PSN: psn,
		Flags: wr.Flags, HasImm: wr.Op == hw.OpSendImm, Imm: wr.Imm,
	}
	if len(from.Port.MACs) > 0 {
		d.Ethernet.Src = from.Port.MACs[0]
	}
	if t == hw.SMI {
		d.SrcQPN, d.PKeyIndex = hw.SMIQPN, int(from.PKeyIndex)
	}
	f, err := d.Frame()
	if f.LRH.SLID = 0; to.DLID == ibproto.PermissiveLID { // The HCA adds the port's LID.
		f.LRH.SLID = ibproto.PermissiveLID
	}
	if t == hw.SMI {
		f.LRH.VL = wire.ManagementVL
	}
	return f, err
}

// putMLX encodes wr for a special QP, with the owner bit in owner. If the headers cannot
// be built, it writes a WQE of size 0, which the device completes with an error in queue
// order.
func (s *sendWriter) putMLX(wqe []format.DataSegment16, wr *hw.SendWR, owner uint64) {
	var headers [maxHeaderSize]byte
	var n, length int
	for i := range wr.SGL {
		length += len(wr.SGL[i].Buf)
	}
	from := s.queue.GetSource()
	var to format.Dest
	readDest(format.VectorOf(wr.Dest), from.Port.LinkLayer, &to)
	f, err := buildFrame(wr, s.queue.Type, &from, &to, ibproto.AddPSN(from.SendPSN, s.packetCount))
	if err == nil {
		// The device rejects a longer payload before it checks the length fields.
		n, err = f.PutHeaders(headers[:], min(length, wire.MaxPayloadSize))
	}
	if err != nil {
		putControl(&wqe[0], owner|format.EncodeOpcodeSize(wr.Op, 0), wr.Flags, 0)
		return
	}
	s.packetCount++

	// As with an SGE list, the WQE is written back to front, so that the HCA cannot
	// prefetch a partly written block as valid.
	end := 1 + countInlineUnits(1, n) + len(wr.SGL)
	if wr.Flags&hw.Inline != 0 {
		end = 1 + countInlineUnits(1, n+length)
	}
	putSegment(&wqe[end], &hw.SGE{})
	putData(wqe, 1, headers[:n], wr)
	first, second := encodeMLXFields(&f.Envelope, to.SL)
	wqe[0][0].Set(owner | format.EncodeOpcodeSize(wr.Op, end+1) | first)
	wqe[0][1].Set(second | uint64(controlFlags.Bits[wr.Flags]&ctrlSignaled)<<32)
}

// readMLX decodes a special QP's WQE and returns the value for w.DataLayout.
func (s *sendReader) readMLX(wqe []format.DataSegment16, w *format.WQE) format.DataLayout {
	from := s.queue.GetSource()
	inline, list, ok := s.reassembler.read(wqe, 1)
	if !ok || wqe[len(wqe)-1].Data().Len != format.InlineBit {
		return format.Malformed
	}
	var f wire.Frame
	packet, err := f.Envelope.Parse(from.Port.LinkLayer, inline)
	if err != nil || f.Framing != from.Framing || f.Header.Peek(packet) != nil || f.Header.Opcode != wireutil.RequestOpcode(hw.UD, w.Op, true, true) {
		return format.Malformed
	}
	data := packet[f.Header.Opcode.HeaderSize():]

	length := len(data)
	for i := range list {
		length += int(list[i].Data().Len)
	}
	if !f.Ethernet.VLAN.Tagged {
		f.Ethernet.VLAN.Priority = uint8(wqe[0][0].Get()>>29) & 7
	}
	first, second := encodeMLXFields(&f.Envelope, f.Ethernet.VLAN.Priority)
	fieldsMatch := uint32(wqe[0][0].Get())>>16 == uint32(first)>>16 && wqe[0][1].Get()&^(ctrlSignaled<<32) == second
	headerPayloadLen, err := f.Header.PayloadLen(f.PacketSize())
	if !fieldsMatch || err != nil || headerPayloadLen != min(length, wire.MaxPayloadSize) || !decodeDest(&f, &from.Port, &w.Dest) {
		return format.Malformed
	}
	if w.Flags, w.Imm = w.Flags&hw.Unsignaled, f.Header.Imm; f.Header.Solicited {
		w.Flags |= hw.Solicited
	}
	return setData(w, data, list)
}

// decodeDest sets d from the headers in f. It returns false if the source GID is not in port.GIDs.
func decodeDest(f *wire.Frame, port *hw.PortInfo, d *format.Dest) bool {
	h := &f.Header
	*d = format.Dest{QPN: h.DestQPN, QKey: h.QKey, HasHeaders: true, PKey: h.PKey, PSN: h.PSN}
	d.DLID, d.SL = f.LRH.DLID, f.LRH.SL
	if f.Framing != wire.InfiniBand {
		if d.Ethernet, d.DMAC = true, f.Ethernet.Dst; f.Ethernet.VLAN.Tagged {
			d.VLAN = f.Ethernet.VLAN
		}
		d.DLID, d.SL = hw.LID(f.UDP.DstPort), f.Ethernet.VLAN.Priority
	}
	if !f.Global {
		return true
	}
	index := slices.Index(port.GIDs, f.GRH.SGID)
	d.Global, d.GIDIndex, d.DGID = true, uint8(index), f.GRH.DGID
	d.HopLimit, d.TrafficClass, d.FlowLabel = f.GRH.HopLimit, f.GRH.TrafficClass, f.GRH.FlowLabel
	return index >= 0
}
