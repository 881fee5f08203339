package shm

import (
	"github.com/dpeng/dpeng/hw"
)

// The peer can write to a record at any time. So each field is read once, and
// checked before it is used.

// A packet is one packet of a batch, parsed.
type packet struct {
	packetHeader
	imm, messageLength uint32    // from the immediate part; messageLength is for a write's completion
	target             hw.Remote // from the target part
	remainingBytes     uint32    // bytes of the message from this packet on
	datagram           []byte
	source             *importedRegion // the region of data by reference; nil if it is unmapped
	data               []byte          // or an atomic's operands
}

// parse reads the packet at the front of b. It returns the rest of b, or nil if
// the packet is malformed.
func (p *packet) parse(s *session, typ hw.QPType, b []byte) []byte {
	if len(b) < packetHeaderSize {
		return nil
	}
	p.packetHeader, b = packetHeader(le.Uint64(b)), b[packetHeaderSize:]
	if typ == hw.UD || p.op() != hw.OpSend {
		if b = p.parseOperation(typ, b); b == nil {
			return nil
		}
	}

	length := p.length()
	switch {
	case p.op().IsAtomic():
		length = operandsSize
	case p.has(byReference):
		if len(b) < referenceSize || length > maxBatchBytes {
			return nil
		}
		if p.source = s.findImport(hw.Key(le.Uint32(b[8:]))); p.source != nil {
			addr := le.Uint64(b)
			if !p.source.Contains(addr, length) {
				return nil
			}
			p.data = p.source.At(addr, length)
		}
		return b[referenceSize:]
	}
	if paddedSize(length) > len(b) {
		return nil
	}
	p.data = b[:length]
	return b[paddedSize(length):]
}

// parseOperation reads the parts between the header and the data.
func (p *packet) parseOperation(typ hw.QPType, b []byte) []byte {
	op := p.op()
	if !typ.Supports(op) || p.has(byReference) && (typ == hw.UD || op.IsReadOrAtomic()) {
		return nil
	}
	if typ == hw.UD {
		size := datagramSize
		if p.has(hasGRH) {
			size += hw.GRHSize
		}
		if len(b) < size {
			return nil
		}
		p.datagram, b = b[:size], b[size:]
	}
	if hasImmediate(op) {
		if len(b) < immediateSize {
			return nil
		}
		p.imm, p.messageLength, b = le.Uint32(b), le.Uint32(b[4:]), b[immediateSize:]
	}
	if op.IsSend() {
		return b
	}
	if len(b) < targetSize {
		return nil
	}
	p.target, p.remainingBytes = hw.Remote{Addr: le.Uint64(b), RKey: hw.Key(le.Uint32(b[8:]))}, le.Uint32(b[12:])
	if p.length() > p.remainingBytes {
		return nil
	}
	return b[targetSize:]
}
