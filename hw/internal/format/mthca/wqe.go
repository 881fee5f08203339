package mthca

import (
	"fmt"
	"math/bits"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// A WQE starts with a next segment. Its first half is the link to the following
// WQE, and holds that WQE's opcode and size:
//
//	0   offset | opcode, of the following WQE
//	4   linkValid | linkFence | units, of the following WQE
//	11  flags
//	12  immediate
const (
	linkValid = 1 << 7 // DBD
	linkFence = 1 << 6
	flagSend  = 1 << 0 // always set
)

var nextFlags = format.NewFlagCodec(1<<3, map[hw.SendFlags]uint8{
	hw.Solicited: 1 << 1, hw.FillIPCsum: 1 << 4, hw.FillL4Csum: 1 << 5, hw.Fence: linkFence,
})

// maxWQEsPerDoorbell is the maximum number of WQEs that one send doorbell announces.
const maxWQEsPerDoorbell = 255

// encodeSendDoorbell returns the doorbell value for count WQEs. counter and link belong to
// the first of them.
func encodeSendDoorbell(qpn uint32, counter uint16, count int, link uint64) uint64 {
	opcode, fence, units := uint32(link>>32)&0x1f, uint32(link)&linkFence>>1, uint32(link)&format.MaxUnits
	return format.EncodeDoorbell(uint32(count)<<24|uint32(counter)<<8|fence|opcode, qpn<<8|units)
}

// sendRing is the state that both sides of a send ring have. A WQE occupies one slot.
type sendRing struct {
	blocks   []format.WQEBB
	stride   int // in blocks
	slots    int
	offset   int // byte offset of the ring in the QP's buffer
	record   *format.Word
	qpn      uint32
	datagram bool
}

func newSendRing(r format.Ring, q format.SendQueue) sendRing {
	return sendRing{
		blocks: memutil.Slots[format.WQEBB](r.Buf), stride: r.Stride / format.BlockSize, slots: r.Slots, offset: r.Offset,
		record: format.WordAt(r.Record), qpn: r.Num, datagram: q.Type.IsDatagram(),
	}
}

// blockIndex returns the index of the first block of the WQE with the given counter.
func (r *sendRing) blockIndex(counter uint16) int { return int(counter) & (r.slots - 1) * r.stride }

func (r *sendRing) slot(counter uint16) []format.DataSegment16 {
	return memutil.Slots[format.DataSegment16](memutil.Bytes(r.blocks[r.blockIndex(counter):][:r.stride]))
}

// link returns the link to the WQE with the given counter, which is in the previous slot.
func (r *sendRing) link(counter uint16) *format.BE64 { return &r.blocks[r.blockIndex(counter-1)][0][0] }

// encodeLink returns a link to block, without the [format.EncodeOpcodeSize] and fence bits.
func (r *sendRing) encodeLink(block int) uint64 {
	return uint64(r.offset+block*format.BlockSize)<<32 | linkValid
}

// slotIndex returns the index of the slot at offset in the QP's buffer.
func (r *sendRing) slotIndex(offset format.Tag) int {
	return (int(offset) - r.offset) / format.BlockSize >> bits.TrailingZeros(uint(r.stride))
}

const destUnits = len(format.AV{})

// A datagram is the segment that holds the destination of a UD WQE.
type datagram struct {
	format.Vector
	// Reserved on hardware, where the driver builds a special QP's headers. The software
	// HCA reads the P_Key index from these bytes instead.
	pkeyIndex format.BE16
	_         [6]byte
}

const (
	gidsPerPort = 32     // a vector's GID index spans both ports
	message2K   = 3 << 4 // shares a byte with the static rate
	noGRH       = 2      // required last byte of the DGID in a vector without a GRH
)

// EncodeAV encodes to. The vector has no MAC or VLAN field, so an Ethernet port derives them
// from the path.
func (Format) EncodeAV(to *format.Address) (av format.AV, err error) {
	d := format.ViewAV[datagram](&av)
	d.Put(to, to.SL)
	d.Rate = message2K
	switch {
	case !to.Global:
		d.DGID[len(d.DGID)-1] = noGRH
	case to.GIDIndex >= gidsPerPort:
		return av, fmt.Errorf("%w: GID index is %d, but the mthca format supports indexes 0 to %d", hw.ErrLimit, to.GIDIndex, gidsPerPort-1)
	default:
		d.GIDIndex += (to.Port - 1) * gidsPerPort
	}
	return av, nil
}

func putDest(av *format.AV, dest *hw.Dest) {
	*av = *format.VectorOf(dest)
	d := format.ViewAV[datagram](av)
	d.SetDestination(dest)
	d.pkeyIndex.Set(dest.PKeyIndex)
}

func readDest(av *format.AV, dest *format.Dest) {
	d := format.ViewAV[datagram](av)
	d.Read(dest)
	dest.GIDIndex, dest.PKeyIndex = dest.GIDIndex%gidsPerPort, d.pkeyIndex.Get()
}
