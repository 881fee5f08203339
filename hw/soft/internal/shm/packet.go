package shm

import (
	"encoding/binary"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// A batchHeader starts each record in a ring. A batch holds packets from one QP to another,
// for consecutive requests. The ring's record header, the batch header and one packet
// header fill half a cache line, which leaves the other half for data.
type batchHeader struct {
	to   ring.Word32   // type<<24 | destination QPN; zeroed to cancel the batch
	from uint32        // packets<<24 | source QPN
	psn  hw.PSN        // of the first packet; the responder may overwrite it with an ackSyndrome
	ack  ring.Position // the sender's consumer position in the opposite ring
}

const (
	batchHeaderSize = 16
	maxBatchPackets = 64
	// maxBatchBytes bounds the bytes that one batch, or one Transmit with direct access,
	// copies. It also keeps each copy below the size at which Go's copy bypasses the cache.
	maxBatchBytes = 512 << 10

	mask24 = 1<<24 - 1
)

func (h *batchHeader) put(t hw.QPType, dest, src hw.QPN, packets int, psn hw.PSN, ack ring.Position) {
	h.to.StoreRelaxed(uint32(t)<<24 | uint32(dest))
	h.from, h.psn, h.ack = uint32(packets)<<24|uint32(src), psn&mask24, ack
}

func (h *batchHeader) dest() (hw.QPType, hw.QPN) {
	to := h.to.Load()
	return hw.QPType(to >> 24), hw.QPN(to & mask24)
}

func (h *batchHeader) source() (src hw.QPN, packets int) {
	from := h.from
	return hw.QPN(from & mask24), int(from >> 24)
}

func (h *batchHeader) cancel()          { h.to.Store(0) }
func (h *batchHeader) isCanceled() bool { return h.to.Load() == 0 }

var le = binary.LittleEndian

// An ackSyndrome tells why the responder did not accept all of an RC batch. A batch that is
// consumed without one was accepted in full.
type ackSyndrome struct {
	outcome       outcome
	detail        uint8         // the status for rejected, the RNR timer for notReady, noSuchQP or 0 for dropped
	violation     hca.Violation // for rejected
	acceptedCount uint8         // packets
}

type outcome uint8

const (
	accepted outcome = iota
	dropped          // no QP expects the batch; it is treated as lost
	notReady         // no receive is posted
	rejected         // the request fails
)

// noSuchQP is the detail of a batch that was dropped because its QP does not exist.
const noSuchQP = 1

func newRejectNAK(status hw.Status) ackSyndrome {
	return ackSyndrome{outcome: rejected, detail: uint8(status)}
}

func (v ackSyndrome) status() hw.Status {
	if status := hw.Status(v.detail); status != hw.Success && status <= hw.GeneralError {
		return status
	}
	return hw.BadResponse
}

func (v ackSyndrome) timer() ibproto.RNRTimer { return ibproto.RNRTimer(v.detail) }

// setSyndrome overwrites the PSN. The outcome goes in the high byte, which is zero in a
// PSN.
func (h *batchHeader) setSyndrome(v ackSyndrome) {
	h.psn = hw.PSN(v.outcome)<<24 | hw.PSN(v.violation)<<16 | hw.PSN(v.detail)<<8 | hw.PSN(v.acceptedCount)
}

func (h *batchHeader) ackSyndrome() ackSyndrome {
	word := h.psn
	return ackSyndrome{outcome(word >> 24), uint8(word >> 8), hca.Violation(word >> 16), uint8(word)}
}

// A packetHeader is the first 8 bytes of a packet. The parts that its opcode and flags
// require follow in this order, each padded to 8 bytes (field sizes are in bytes):
//
//	datagram   UD: Q_Key 4, SL 1, and with hasGRH the GRH
//	immediate  with immediate or invalidate: the value 4, the message's length 4
//	target     write, read, atomic: address 8, rkey 4, remaining bytes of the message 4
//	operands   atomic: operand 8, compare 8; the result overwrites the operand
//	reference  with byReference: address 8, key 4
//	data       otherwise; for a read, space for the response
type packetHeader uint64

const (
	packetHeaderSize = 8
	datagramSize     = 8
	immediateSize    = 8
	targetSize       = 16
	operandsSize     = 16
	referenceSize    = 16

	// maxHeadersSize is the maximum size of a packet without its data.
	maxHeadersSize = packetHeaderSize + datagramSize + hw.GRHSize + immediateSize
)

type packetFlags uint8

const (
	continues   packetFlags = 1 << iota // is not its message's first packet
	unfinished                          // is not its message's last
	byReference                         // its data stays in the requester's region
	solicited
	hasGRH
)

func newPacketHeader(op hw.Opcode, flags packetFlags, length uint32) packetHeader {
	return packetHeader(length)<<32 | packetHeader(flags)<<8 | packetHeader(op)
}

func (h packetHeader) op() hw.Opcode          { return hw.Opcode(h) }
func (h packetHeader) has(f packetFlags) bool { return packetFlags(h>>8)&f != 0 }
func (h packetHeader) length() uint32         { return uint32(h >> 32) }

// isSend reports whether the opcode is OpSend and the flags equal flags.
func (h packetHeader) isSend(flags packetFlags) bool {
	return uint16(h) == uint16(newPacketHeader(hw.OpSend, flags, 0))
}

func (h packetHeader) put(b []byte) { *memutil.View[packetHeader](b) = h }

func hasImmediate(op hw.Opcode) bool {
	return op == hw.OpSendImm || op == hw.OpSendInvalidate || op == hw.OpWriteImm
}

func paddedSize(n uint32) int { return (int(n) + 7) &^ 7 }
