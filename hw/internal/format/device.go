package format

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/wire"
)

// MaxSegments is the maximum number of entries in a scatter/gather list.
const MaxSegments = 16

// A Segment is a decoded scatter/gather entry.
type Segment struct {
	Addr uint64
	Len  uint32
	LKey hw.Key
}

// A WQE is a decoded send work request. Only the fields that its opcode and QP type use
// are set. Its slices are valid until the next call to [SendReader.Read].
type WQE struct {
	Control
	DataLayout DataLayout
	Imm        uint32 // immediate data, or the rkey to invalidate

	Segment Segment // if the data is one SGE
	Remote  hw.Remote
	List    []DataSegment16 // if the data is an SGE list
	Inline  []byte          // if the data is inline

	Operand uint64
	Compare uint64

	Dest Dest
}

// Control holds the WQE fields that are needed to generate its completion.
type Control struct {
	Tag   Tag
	Op    hw.Opcode
	Flags hw.SendFlags
}

// DataLayout selects the field of a [WQE] that describes its data.
type DataLayout uint8

// The data layouts.
const (
	SingleSGE  DataLayout = iota // WQE.Segment: one data segment
	SGEList                      // WQE.List: zero or several data segments
	InlineData                   // WQE.Inline: the bytes are in the WQE
	Malformed                    // the WQE is invalid
)

// A RecvWQE is the tag and the first segment of a decoded receive work request.
type RecvWQE struct {
	Segment Segment // Len is 0 if the list is empty
	Tag     Tag
}

// A SendReader is the device side of a send ring.
type SendReader interface {
	// IsValidDoorbell reports whether the doorbell value is valid for this ring. It is safe to
	// call from any goroutine.
	IsValidDoorbell(doorbell uint64) bool
	// FirstTag returns the tag of the first WQE.
	FirstTag() Tag
	// Read decodes posted WQEs into dst, starting with the WQE tagged start. It returns
	// their number and the tag of the next WQE. A WQE can be read again until it
	// completes.
	Read(start Tag, dst []WQE) (n int, next Tag)
}

// A RecvReader is the device side of a receive ring or an SRQ.
type RecvReader interface {
	// Peek decodes the next WQEs into dst without consuming them, and returns their number.
	Peek(dst []RecvWQE) int
	// List decodes the scatter list of the peeked WQE tag into dst, and returns its length.
	List(tag Tag, dst []Segment) int
	// Consume advances past n peeked WQEs.
	Consume(n int)
	// Len returns the number of WQEs posted and not consumed.
	Len() int
}

// RxMetadata holds the properties of a received datagram that hw.Completion has no field for.
type RxMetadata struct {
	VLAN      wire.VLAN
	Checksums checksum.Result // zero unless checksum offload is enabled
}

// HasRxMetadata marks a datagram's completion for [CQWriter.Write].
const HasRxMetadata hw.CompletionFlags = 1 << 7

// A CQWriter is the device side of a completion ring.
type CQWriter interface {
	// Write encodes one or more completions, whose IDs are Tags, and publishes them to the
	// driver atomically. If completions[i] has [HasRxMetadata], Write also encodes
	// metadata[i].
	Write(completions []hw.Completion, metadata []RxMetadata)
	// Arm decodes the value of an arm doorbell. hasUnread is set if the driver had unread
	// CQEs when it rang the doorbell.
	Arm(doorbell uint64) (solicitedOnly, hasUnread bool)
}
