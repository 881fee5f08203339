package format

import "math/bits"

// Big-endian fields of a ring, for little-endian CPUs. Each is accessed with one load or
// store. encoding/binary may compile to one store per byte, which also defeats
// store-to-load forwarding.
type (
	// BE16 is a big-endian uint16.
	BE16 uint16
	// BE32 is a big-endian uint32.
	BE32 uint32
	// BE64 is a big-endian uint64.
	BE64 uint64
)

// Get returns f in host byte order.
func (f BE16) Get() uint16 { return bits.ReverseBytes16(uint16(f)) }

// Get returns f in host byte order.
func (f BE32) Get() uint32 { return bits.ReverseBytes32(uint32(f)) }

// Get returns f in host byte order.
func (f BE64) Get() uint64 { return bits.ReverseBytes64(uint64(f)) }

// Set stores v in big-endian byte order.
func (f *BE16) Set(v uint16) { *f = BE16(bits.ReverseBytes16(v)) }

// Set stores v in big-endian byte order.
func (f *BE32) Set(v uint32) { *f = BE32(bits.ReverseBytes32(v)) }

// Set stores v in big-endian byte order.
func (f *BE64) Set(v uint64) { *f = BE64(bits.ReverseBytes64(v)) }
