package mad

import (
	"math/bits"

	"github.com/dpeng/dpeng/hw"
)

// A Payload is the data of a MAD: a pointer to a CM message, [NodeInfo], [PortInfo] or [PortCounters].
type Payload interface {
	// attributeID returns the value for Header.Attribute.
	attributeID() Attribute
	// transcode encodes or decodes every field, in the direction of the codec.
	transcode(codec)
}

// Put writes p's fields to m, and its attribute ID to m's header.
func (m *MAD) Put(p Payload) {
	be.PutUint16(m[16:], uint16(p.attributeID()))
	clear(m.Data())
	p.transcode(codec{m.Data(), true})
}

// Read decodes the data of m into p. It does not check the attribute ID in the header.
func (m *MAD) Read(p Payload) { p.transcode(codec{m.Data(), false}) }

// A codec encodes fields into b, or decodes them from b, so that one method per message
// describes its layout for both directions.
type codec struct {
	b        []byte
	encoding bool
}

func (c codec) atOffset(offset int) codec { return codec{c.b[offset:], c.encoding} }

func (c codec) transcodeBytes(v []byte, offset int) {
	if c.encoding {
		copy(c.b[offset:], v)
	} else {
		copy(v, c.b[offset:])
	}
}

func (c codec) transcodeFlag(v *bool, offset, bitOffset int) {
	n := boolToByte(*v)
	if transcodeField(c, &n, offset, bitOffset, 1); !c.encoding {
		*v = n != 0
	}
}

// transcodeMTU transcodes the 4-bit code of an MTU. An unknown code decodes as an invalid MTU.
func (c codec) transcodeMTU(v *hw.MTU, offset, bitOffset int) {
	code := uint8(bits.Len(uint(*v) >> 8))
	if transcodeField(c, &code, offset, bitOffset, 4); !c.encoding {
		*v = 128 << code
	}
}

// transcodeField transcodes a big-endian integer of width bits. It starts bitOffset bits
// after the most significant bit of the byte at offset, as in the specification's tables.
func transcodeField[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c codec, v *T, offset, bitOffset, width int) {
	var word [8]byte
	b := c.b[offset:][:(bitOffset+width+7)/8]
	copy(word[:], b)
	shift, mask := 64-bitOffset-width, ^uint64(0)>>(64-width)
	if !c.encoding {
		*v = T(be.Uint64(word[:]) >> shift & mask)
		return
	}
	be.PutUint64(word[:], be.Uint64(word[:])|uint64(*v)&mask<<shift)
	copy(b, word[:])
}
