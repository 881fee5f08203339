package mlx5

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// In a UD WQE, an address vector follows the control segment. With checksum offload, one
// unit of padding (mlx5_wqe_eth_pad) and an Ethernet segment (mlx5_wqe_eth_seg) without
// inline headers follow the vector. Byte 4 of the Ethernet segment holds the checksum
// flags.
const avUnits, ethUnits = len(format.AV{}), 2

var checksumFlags = format.NewFlagCodec(0, map[hw.SendFlags]uint8{hw.FillIPCsum: 1 << 6, hw.FillL4Csum: 1 << 7})

// countDestUnits returns the number of units between the control segment and the data of a
// datagram WQE, or 0 if q is a connected QP.
func countDestUnits(q format.SendQueue) int {
	switch {
	case q.Checksums:
		return avUnits + ethUnits
	case q.Type.IsDatagram():
		return avUnits
	default:
		return 0
	}
}

// An av is an mlx5_wqe_av.
type av struct {
	qkey format.BE32
	// Reserved on hardware, which has one QP1 per partition. The software HCA has a single
	// QP1 and reads the P_Key index from this word.
	pkeyIndex format.BE32
	qpn       format.BE32 // with avExtended
	sl        uint8
	_         uint8
	dlid      format.BE16
	_         [10]byte
	class     uint8
	hopLimit  uint8
	route     format.BE32 // avGRH | GID index<<20 | flow label
	dgid      hw.GID
}

const (
	avExtended = 1 << 31
	avGRH      = 1 << 30
)

// EncodeAV encodes to in the InfiniBand layout. An Ethernet port resolves the destination MAC itself.
func (Format) EncodeAV(to *format.Address) (vector format.AV, err error) {
	a := format.ViewAV[av](&vector)
	a.sl = to.SL
	a.dlid.Set(uint16(to.DLID))
	if to.Global {
		a.class, a.hopLimit, a.dgid = to.TrafficClass, to.HopLimit, to.DGID
		a.route.Set(avGRH | uint32(to.GIDIndex)<<20 | to.FlowLabel)
	}
	return vector, nil
}

// putDest encodes the destination of wr. len(units) must equal countDestUnits.
func putDest(units []format.DataSegment16, wr *hw.SendWR, gsi bool) {
	vector := (*format.AV)(units)
	*vector = *format.VectorOf(wr.Dest)
	a := format.ViewAV[av](vector)
	a.qkey.Set(wr.Dest.QKey)
	if gsi {
		a.pkeyIndex.Set(uint32(wr.Dest.PKeyIndex))
	}
	a.qpn.Set(avExtended | uint32(wr.Dest.QPN))
	if eth := units[avUnits:]; len(eth) == ethUnits {
		eth[0], eth[1] = format.DataSegment16{}, format.DataSegment16{}
		eth[1][0].Set(uint64(checksumFlags.Bits[wr.Flags]) << 24)
	}
}

// readDest is the inverse of putDest.
func readDest(units []format.DataSegment16, w *format.WQE) {
	a := format.ViewAV[av]((*format.AV)(units))
	route := a.route.Get()
	w.Dest = format.Dest{QKey: a.qkey.Get(), PKeyIndex: uint16(a.pkeyIndex.Get()), QPN: hw.QPN(a.qpn.Get() & format.Mask24)}
	w.Dest.Path = hw.Path{
		DLID:         hw.LID(a.dlid.Get()),
		SL:           a.sl & 0xf,
		Global:       route&avGRH != 0,
		GIDIndex:     uint8(route >> 20),
		HopLimit:     a.hopLimit,
		TrafficClass: a.class,
		FlowLabel:    route & 0xfffff,
		DGID:         a.dgid,
	}
	if eth := units[avUnits:]; len(eth) == ethUnits {
		w.Flags |= checksumFlags.Flags[uint8(eth[1][0].Get()>>24)]
	}
}
