package wire

import (
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/icrc"
)

// A Frame is one packet with its envelope: everything on the link except an Ethernet FCS.
type Frame struct {
	Envelope
	Header  Header
	Payload []byte
}

// A CRCStatus is the result of verifying a CRC.
type CRCStatus uint8

// The results of verifying a CRC.
const (
	CRCUnchecked CRCStatus = iota // the CRC, or a byte that it covers, is missing
	CRCGood
	CRCBad
)

func toCRCStatus(ok bool) CRCStatus {
	if ok {
		return CRCGood
	}
	return CRCBad
}

// CRCs holds the status of a frame's CRCs. Only InfiniBand frames have a VCRC.
type CRCs struct{ ICRC, VCRC CRCStatus }

// OK reports whether a receiver accepts the frame: ICRC is good and VCRC is not bad.
func (c CRCs) OK() bool { return c.ICRC == CRCGood && c.VCRC != CRCBad }

// Size returns the serialized size of f in bytes.
func (f *Frame) Size() int {
	size := f.Envelope.Size() + f.Header.Opcode.PacketSize(len(f.Payload))
	if f.Framing == InfiniBand {
		size += VCRCSize
	}
	return size
}

// PutHeaders writes the envelope and the transport headers for a payload of payloadLen
// bytes to b. It returns their size, at most [MaxEnvelopeSize] + [MaxHeaderSize].
func (f *Frame) PutHeaders(b []byte, payloadLen int) (int, error) {
	switch op := f.Header.Opcode; {
	case !op.isKnown():
		return 0, ErrOpcode
	case payloadLen < 0 || payloadLen > MaxPayloadSize || payloadLen > 0 && !op.Has(Payload):
		return 0, ErrLength
	}
	n, err := f.Envelope.Put(b, f.Header.Opcode.PacketSize(payloadLen))
	if err != nil {
		return 0, err
	}
	return n + f.Header.Put(b[n:], payloadLen), nil
}

// Put writes f, including padding and CRCs, to b and returns f.Size(). It computes the UDP
// checksum only if f.UDP.Checksum is not zero.
func (f *Frame) Put(b []byte) (int, error) {
	n, err := f.PutHeaders(b, len(f.Payload))
	if err != nil {
		return 0, err
	}
	start := f.Envelope.Size()
	end := start + f.Header.Opcode.PacketSize(len(f.Payload))
	b = slices.Clip(b)
	n += copy(b[n:end], f.Payload)
	clear(b[n:end])
	f.newFlow(b).PutICRC(b[start:end], f.ID)
	switch {
	case f.Framing == InfiniBand:
		le.PutUint16(b[end:], icrc.VCRC(b[:end]))
	case f.Framing == RoCEv2 && f.UDP.Checksum != 0:
		putUDPChecksum(b[start-UDPSize:end], &f.GRH)
	}
	return f.Size(), nil
}

// Parse decodes the frame in b and verifies its CRCs. A bad CRC is reported in crcs, not
// as an error. If the packet is complete, crcs is set even when its transport header is
// invalid. Trailing bytes, such as Ethernet padding, are ignored. As with
// [Envelope.Parse], the caller must check the UDP port.
func (f *Frame) Parse(link hw.LinkLayer, b []byte) (crcs CRCs, err error) {
	f.Header, f.Payload = Header{}, nil
	rest, err := f.Envelope.Parse(link, b)
	if err != nil {
		return CRCs{}, err
	}
	size := f.PacketSize()
	if len(rest) < size {
		return CRCs{}, ErrTruncated
	}
	crcs.ICRC = toCRCStatus(f.newFlow(b).VerifyICRC(rest[:size], f.ID))
	if f.Framing == InfiniBand {
		if ok, present := icrc.VerifyVCRC(b, f.LRH.Words); present {
			crcs.VCRC = toCRCStatus(ok)
		}
	}
	f.Payload, err = f.Header.Parse(rest[:size])
	return crcs, err
}

// newFlow returns the ICRC flow of a frame that starts with the serialized e.
func (e *Envelope) newFlow(frame []byte) icrc.Flow {
	if !e.Global {
		return icrc.NewFlow(frame[:LRHSize])
	}
	return icrc.NewFlow(frame[e.linkSize():e.Size()])
}
