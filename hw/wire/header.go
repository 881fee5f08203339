package wire

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Header is the BTH and its extension headers. Opcode selects the fields that are
// present on the wire. Put and Parse access no others, so a Header can be reused without
// clearing. Reserved bits are written as zero and ignored when parsing.
type Header struct {
	Opcode     Opcode
	Solicited  bool
	Migrated   bool // MigReq: no alternate path is armed
	AckRequest bool
	FECN, BECN bool
	Pad        uint8 // set by Parse; Put computes it from the payload length
	PKey       uint16
	DestQPN    hw.QPN
	PSN        hw.PSN

	QKey   uint32 // DETH
	SrcQPN hw.QPN // DETH

	Remote  hw.Remote // RETH and AtomicETH
	DMALen  uint32    // RETH: the length of the whole message
	Operand uint64    // AtomicETH: the value to add, or to swap in
	Compare uint64    // AtomicETH

	Syndrome Syndrome // AETH
	MSN      uint32   // AETH, 24 bits
	Original uint64   // AtomicAckETH

	Imm uint32 // the immediate data, or the rkey of an IETH
}

// Bits of the three words of a BTH.
const (
	bthSolicited  uint32 = 1 << 23
	bthMigrated   uint32 = 1 << 22
	bthPadShift          = 20
	bthVersion    uint32 = 0xf << 16
	bthFECN       uint32 = 1 << 31
	bthBECN       uint32 = 1 << 30
	bthAckRequest uint32 = 1 << 31
)

// Put writes h to b, for a payload of payloadLen bytes, and returns the header size.
func (h *Header) Put(b []byte, payloadLen int) int {
	size, parts := h.Opcode.HeaderSize(), opcodes[h.Opcode].parts
	bth := (*[BTHSize]byte)(b)
	be.PutUint32(bth[0:], uint32(h.Opcode)<<24|maskIf(h.Solicited, bthSolicited)|maskIf(h.Migrated, bthMigrated)|
		uint32(ibproto.PadLen(payloadLen))<<bthPadShift|uint32(h.PKey))
	be.PutUint32(bth[4:], maskIf(h.FECN, bthFECN)|maskIf(h.BECN, bthBECN)|uint32(h.DestQPN)&mask24)
	be.PutUint32(bth[8:], maskIf(h.AckRequest, bthAckRequest)|uint32(h.PSN)&mask24)

	ext := b[BTHSize:]
	switch {
	case parts&RETH != 0:
		putRemote(ext, h.Remote)
		be.PutUint32(ext[12:], h.DMALen)
	case parts&AETH != 0:
		be.PutUint32(ext, uint32(h.Syndrome)<<24|h.MSN&mask24)
		if parts&AtomicAckETH != 0 {
			be.PutUint64(ext[AETHSize:], h.Original)
		}
	case parts&DETH != 0:
		be.PutUint32(ext, h.QKey)
		be.PutUint32(ext[4:], uint32(h.SrcQPN)&mask24)
	case parts&AtomicETH != 0:
		putRemote(ext, h.Remote)
		be.PutUint64(ext[12:], h.Operand)
		be.PutUint64(ext[20:], h.Compare)
	case parts&cnpReserved != 0:
		*(*[cnpReservedSize]byte)(ext) = [cnpReservedSize]byte{}
	}
	if parts&(Imm|IETH) != 0 {
		be.PutUint32(b[size-ImmSize:], h.Imm)
	}
	return size
}

// Parse decodes the complete packet b, from BTH to ICRC, and returns its payload without
// padding. It does not verify the ICRC; [Frame.Parse] does. The BTH fields are set even on
// error, provided that b has at least [BTHSize] bytes.
func (h *Header) Parse(b []byte) (payload []byte, err error) {
	if err := h.Peek(b); err != nil {
		return nil, err
	}
	n, err := h.PayloadLen(len(b))
	if err != nil {
		return nil, err
	}
	return b[h.Opcode.HeaderSize():][:n], nil
}

// PayloadLen returns the payload length of a packet of packetSize bytes whose parsed header is h.
func (h *Header) PayloadLen(packetSize int) (int, error) {
	n := packetSize - h.Opcode.HeaderSize() - int(h.Pad) - ICRCSize
	if n < 0 || n > MaxPayloadSize || packetSize%4 != 0 || n > 0 && !h.Opcode.Has(Payload) {
		return 0, ErrLength
	}
	return n, nil
}

// Peek is like Parse, but b needs to hold only the headers.
func (h *Header) Peek(b []byte) error {
	if len(b) < BTHSize {
		return ErrTruncated
	}
	w0, w1, w2 := be.Uint32(b), be.Uint32(b[4:]), be.Uint32(b[8:])
	h.Opcode, h.Pad, h.PKey = Opcode(w0>>24), uint8(w0>>bthPadShift&3), uint16(w0)
	h.Solicited, h.Migrated = w0&bthSolicited != 0, w0&bthMigrated != 0
	h.FECN, h.BECN, h.DestQPN = w1&bthFECN != 0, w1&bthBECN != 0, hw.QPN(w1&mask24)
	h.AckRequest, h.PSN = w2&bthAckRequest != 0, hw.PSN(w2&mask24)

	size, parts := h.Opcode.HeaderSize(), opcodes[h.Opcode].parts
	switch ext := b[BTHSize:]; {
	case w0&bthVersion != 0:
		return ErrVersion
	case parts == 0:
		return ErrOpcode
	case len(b) < size:
		return ErrTruncated
	case parts&RETH != 0:
		h.Remote, h.DMALen = parseRemote(ext), be.Uint32(ext[12:])
	case parts&AETH != 0:
		h.Syndrome, h.MSN = Syndrome(ext[0]), be.Uint32(ext)&mask24
		if parts&AtomicAckETH != 0 {
			h.Original = be.Uint64(ext[AETHSize:])
		}
	case parts&DETH != 0:
		h.QKey, h.SrcQPN = be.Uint32(ext), hw.QPN(be.Uint32(ext[4:])&mask24)
	case parts&AtomicETH != 0:
		h.Remote, h.Operand, h.Compare = parseRemote(ext), be.Uint64(ext[12:]), be.Uint64(ext[20:])
	}
	if parts&(Imm|IETH) != 0 {
		h.Imm = be.Uint32(b[size-ImmSize:])
	}
	return nil
}

func putRemote(b []byte, r hw.Remote) {
	be.PutUint64(b, r.Addr)
	be.PutUint32(b[8:], uint32(r.RKey))
}

func parseRemote(b []byte) hw.Remote {
	return hw.Remote{Addr: be.Uint64(b), RKey: hw.Key(be.Uint32(b[8:]))}
}
