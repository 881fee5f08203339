package capture

import (
	"encoding/binary"
	"time"

	"github.com/gopacket/gopacket/layers"
)

// Wireshark reads native InfiniBand frames from Extensible Record Format (ERF) records.
const (
	linkTypeERF layers.LinkType = 197

	erfHeaderSize     = 16
	erfExtensionSize  = 8
	erfEthernetPad    = 2
	erfMoreHeaders    = 0x80 // in the type, and in the first byte of an extension
	erfVaryingLength  = 0x04
	erfTypeEthernet   = 2
	erfTypeInfiniBand = 21
)

var be = binary.BigEndian

// appendERF appends the record of an InfiniBand frame to b.
func appendERF(b []byte, t time.Time, frame []byte) []byte {
	fixedPoint := uint64(t.Unix())<<32 | uint64(t.Nanosecond())<<32/uint64(time.Second)
	b = binary.LittleEndian.AppendUint64(b, fixedPoint)
	b = append(b, erfTypeInfiniBand, erfVaryingLength)
	b = be.AppendUint16(b, uint16(erfHeaderSize+len(frame)))
	b = be.AppendUint16(b, 0) // loss counter
	b = be.AppendUint16(b, uint16(len(frame)))
	return append(b, frame...)
}

// parseERF returns the type of a record, and its frame without the padding.
func parseERF(record []byte) (erfType uint8, frame []byte) {
	if len(record) < erfHeaderSize {
		return 0, nil
	}
	erfType, frame = record[8]&^erfMoreHeaders, record[erfHeaderSize:]
	for flags := record[8]; flags&erfMoreHeaders != 0 && len(frame) > 0; {
		flags, frame = frame[0], skipBytes(frame, erfExtensionSize)
	}
	if erfType == erfTypeEthernet {
		frame = skipBytes(frame, erfEthernetPad)
	}
	return erfType, frame[:min(len(frame), int(be.Uint16(record[14:])))]
}

// skipBytes returns b without its first n bytes, or an empty slice if b is shorter.
func skipBytes(b []byte, n int) []byte { return b[min(n, len(b)):] }
