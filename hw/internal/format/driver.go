package format

import "github.com/dpeng/dpeng/hw"

// A SendWriter is the driver side of a send ring.
type SendWriter interface {
	// Post encodes wrs and rings the doorbell once (in mthca, once per 255 WQEs).
	// wrs[i] gets the sequence number seq+i.
	Post(wrs []hw.SendWR, seq uint16)
	// Seq returns the sequence number of the work request that a CQE's tag identifies. It
	// must be called once per CQE, in order, and may run concurrently with Post.
	Seq(Tag) uint16
}

// A RecvWriter is the driver side of a receive ring, whose WQEs complete in order.
type RecvWriter interface {
	// Post encodes wrs and updates the doorbell record.
	Post(wrs []hw.RecvWR)
}

// An SRQWriter is the driver side of an SRQ, whose WQEs complete in any order.
type SRQWriter interface {
	// Post encodes wrs, stores each ID in ids at the index of its slot, and updates the doorbell record.
	Post(wrs []hw.RecvWR, ids []uint64)
	// Free appends the slot of a completed WQE to the free list and returns its index.
	Free(Tag) (slot int)
}

// A CQReader is the driver side of a completion ring.
type CQReader interface {
	// Read decodes CQEs into dst, returns their slots to the device, and returns their
	// number. ID holds the Tag. Op distinguishes receives from sends, but not the kinds of
	// send.
	Read(dst []hw.Completion) int
	// Arm requests one completion event.
	Arm(solicitedOnly bool)
	// RecordEvent records the delivery of a completion event.
	RecordEvent()
}
