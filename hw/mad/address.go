package mad

import (
	"encoding/binary"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// An Address is the destination of a MAD, or the source of a received MAD and thus the
// destination of its response. The GRH fields of Path apply only if Path.Global is set.
type Address struct {
	hw.Path
	QPN        hw.QPN
	QKey       uint32
	PKeyIndex  uint16
	PathBits   uint8
	StaticRate uint8 // only the Windows layouts carry it
}

// A Layout is a binary representation of an [Address]. The bytes do not identify their layout.
type Layout uint8

// The supported layouts.
const (
	Linux         Layout = iota // ib_mad_addr, of ib_user_mad
	WindowsNative               // WinMad's, with the first word of a GRH
	WindowsUmad                 // WinOFED libibumad's, with a little-endian flow label
)

// Size returns the size of an address in bytes.
func (l Layout) Size() int {
	if l == Linux {
		return 44
	}
	return 40
}

// DetectWindowsLayout guesses the Windows layout of b from the GRH version nibble of
// [WindowsNative]. Use it only if the origin of b is unknown: a [WindowsUmad] address
// whose flow label ends in 0x60 to 0x6f is misdetected as native. Without a GRH, the two
// layouts are identical.
func DetectWindowsLayout(b []byte) Layout {
	if len(b) > 8 && b[8]>>4 == grhVersion {
		return WindowsNative
	}
	return WindowsUmad
}

const (
	grhVersion    = 6
	flowLabelMask = 1<<20 - 1
	gidOffset     = 16 // in every layout
)

var le, native = binary.LittleEndian, binary.NativeEndian

// Put writes a to the first Size bytes of b.
func (l Layout) Put(b []byte, a Address) {
	clear(b[:l.Size()])
	if !a.Global {
		a.Path = hw.Path{DLID: a.DLID, SL: a.SL}
	}
	flow := a.FlowLabel & flowLabelMask
	be.PutUint32(b, uint32(a.QPN))
	be.PutUint32(b[4:], a.QKey)
	copy(b[gidOffset:], a.DGID[:])
	if l == Linux {
		be.PutUint16(b[8:], uint16(a.DLID))
		b[10], b[11], b[12], b[13], b[14], b[15] = a.SL, a.PathBits, boolToByte(a.Global), a.GIDIndex, a.HopLimit, a.TrafficClass
		be.PutUint32(b[32:], flow)
		native.PutUint16(b[36:], a.PKeyIndex)
		return
	}
	le.PutUint16(b[12:], a.PKeyIndex)
	be.PutUint16(b[34:], uint16(a.DLID))
	b[14], b[15], b[36], b[37], b[38], b[39] = a.HopLimit, a.GIDIndex, a.SL, a.PathBits, a.StaticRate, boolToByte(a.Global)
	if l == WindowsUmad {
		le.PutUint32(b[8:], flow)
		b[32] = a.TrafficClass
	} else if a.Global {
		be.PutUint32(b[8:], grhVersion<<28|uint32(a.TrafficClass)<<20|flow)
	}
}

// Parse reads an address from the first Size bytes of b.
func (l Layout) Parse(b []byte) (Address, error) {
	if len(b) < l.Size() {
		return Address{}, fmt.Errorf("%w: MAD address has %d bytes, expected %d", hw.ErrInvalid, len(b), l.Size())
	}
	a := Address{QPN: hw.QPN(uint24(b[1:])), QKey: be.Uint32(b[4:]), DGID: hw.GID(b[gidOffset:])}
	if l == Linux {
		a.DLID, a.FlowLabel, a.PKeyIndex = hw.LID(be.Uint16(b[8:])), be.Uint32(b[32:]), native.Uint16(b[36:])
		a.SL, a.PathBits, a.Global, a.GIDIndex, a.HopLimit, a.TrafficClass = b[10], b[11], b[12] != 0, b[13], b[14], b[15]
	} else {
		a.DLID, a.FlowLabel, a.PKeyIndex = hw.LID(be.Uint16(b[34:])), le.Uint32(b[8:]), le.Uint16(b[12:])
		a.HopLimit, a.GIDIndex, a.SL, a.PathBits, a.StaticRate, a.Global = b[14], b[15], b[36], b[37], b[38], b[39] != 0
		a.TrafficClass = b[32]
	}
	switch {
	case !a.Global:
		a.Path = hw.Path{DLID: a.DLID, SL: a.SL}
	case l == WindowsNative:
		word := be.Uint32(b[8:])
		if word>>28 != grhVersion {
			return Address{}, fmt.Errorf("%w: WindowsNative MAD address has GRH version %d, expected %d: the layout may be WindowsUmad",
				hw.ErrInvalid, word>>28, grhVersion)
		}
		a.TrafficClass, a.FlowLabel = uint8(word>>20), word
	}
	a.FlowLabel &= flowLabelMask
	return a, nil
}

func boolToByte(b bool) byte {
	if b {
		return 1
	}
	return 0
}
