// Package mad encodes and decodes InfiniBand management datagrams (MADs): the common
// header, umad addresses, the connection manager's messages, and the port attributes that
// a software port reports. It does no I/O; package engine/agent sends and receives MADs.
//
// To build a MAD, call [New] with a [Header] and then [MAD.Put] with a [Payload], or call
// [NewCM]. To decode one, call [Parse] and then [MAD.Read] or [ParseCM].
package mad

import (
	"encoding/binary"
	"fmt"
)

var be = binary.BigEndian

// The sizes of a MAD and of its header.
const (
	Size       = 256
	HeaderSize = 24
)

// BaseVersion is the first byte of every InfiniBand MAD.
const BaseVersion = 1

// A MAD is a management datagram.
type MAD [Size]byte

// A Class is a management class.
type Class uint8

// The classes that dpeng serves itself.
const (
	ClassSubnet         Class = 0x01
	ClassPerformance    Class = 0x04
	ClassCM             Class = 0x07
	ClassSubnetDirected Class = 0x81
)

// IsSubnet reports whether c is a subnet management class, which uses QP0 instead of QP1.
func (c Class) IsSubnet() bool { return c == ClassSubnet || c == ClassSubnetDirected }

// HasOUI reports whether c is a vendor class whose MADs carry the vendor's OUI.
func (c Class) HasOUI() bool { return c >= 0x30 && c <= 0x4f }

// A Method is the operation of a request or response.
type Method uint8

// The methods that all classes share.
const (
	Get         Method = 0x01
	Set         Method = 0x02
	Send        Method = 0x03
	Trap        Method = 0x05
	Report      Method = 0x06
	TrapRepress Method = 0x07
	GetResp     Method = 0x81
	ReportResp  Method = 0x86
)

const responseBit = 0x80

// IsResponse reports whether m is a response method.
func (m Method) IsResponse() bool { return m&responseBit != 0 || m == TrapRepress }

// response returns the response method for the request method m.
func (m Method) response() Method {
	switch m {
	case Set:
		return GetResp
	case Trap:
		return TrapRepress
	default:
		return m | responseBit
	}
}

// Status is the status code of a response. Its high byte is class-specific.
type Status uint16

// The statuses that all classes share.
const (
	StatusBadVersion   Status = 1 << 2
	StatusBadMethod    Status = 2 << 2
	StatusBadAttribute Status = 3 << 2 // unsupported combination of method and attribute
	StatusBadValue     Status = 7 << 2 // invalid value in the attribute or its modifier
)

// An Attribute is an attribute ID. Its meaning depends on the management class.
type Attribute uint16

// Header is the common MAD header.
type Header struct {
	Class         Class
	ClassVersion  uint8
	Method        Method
	Status        Status
	ClassSpecific uint16
	TID           uint64 // transaction ID, echoed in the response
	Attribute     Attribute
	Modifier      uint32
}

// New returns a MAD with the header h and zeroed data.
func New(h Header) *MAD {
	m := new(MAD)
	m.SetHeader(h)
	return m
}

// Parse returns b as a MAD, without copying it.
func Parse(b []byte) (*MAD, error) {
	switch {
	case len(b) != Size:
		return nil, fmt.Errorf("MAD has %d bytes, expected %d", len(b), Size)
	case b[0] != BaseVersion:
		return nil, fmt.Errorf("MAD base version is %d, expected %d", b[0], BaseVersion)
	}
	return (*MAD)(b), nil
}

// Header returns m's header.
func (m *MAD) Header() Header {
	return Header{
		Class: Class(m[1]), ClassVersion: m[2], Method: Method(m[3]),
		Status: Status(be.Uint16(m[4:])), ClassSpecific: be.Uint16(m[6:]), TID: be.Uint64(m[8:]),
		Attribute: Attribute(be.Uint16(m[16:])), Modifier: be.Uint32(m[20:]),
	}
}

// SetHeader writes m's header.
func (m *MAD) SetHeader(h Header) {
	m[0], m[1], m[2], m[3] = BaseVersion, byte(h.Class), h.ClassVersion, byte(h.Method)
	be.PutUint16(m[4:], uint16(h.Status))
	be.PutUint16(m[6:], h.ClassSpecific)
	be.PutUint64(m[8:], h.TID)
	be.PutUint32(m[16:], uint32(h.Attribute)<<16)
	be.PutUint32(m[20:], h.Modifier)
}

// Data returns the bytes after the header. They alias m.
func (m *MAD) Data() []byte { return m[HeaderSize:] }

// ouiOffset is the offset of the OUI, after the RMPP header and a reserved byte.
const ouiOffset = 37

// OUI returns the vendor OUI of m, or 0 if its class has none.
func (m *MAD) OUI() uint32 {
	if !Class(m[1]).HasOUI() {
		return 0
	}
	return uint24(m[ouiOffset:])
}

// SetOUI sets the vendor OUI, for a class that [Class.HasOUI]. The vendor's data follows
// it, at offset 16 of [MAD.Data].
func (m *MAD) SetOUI(oui uint32) { putUint24(m[ouiOffset:], oui) }

// Response returns a copy of the request m with the response method and the given status.
func (m *MAD) Response(status Status) *MAD {
	response, h := *m, m.Header()
	h.Method, h.Status = h.Method.response(), status
	response.SetHeader(h)
	return &response
}

func uint24(b []byte) uint32 { return uint32(b[0])<<16 | uint32(be.Uint16(b[1:])) }

func putUint24(b []byte, v uint32) {
	b[0] = byte(v >> 16)
	be.PutUint16(b[1:], uint16(v))
}
