package main

import (
	"bytes"
	"encoding/binary"
)

// NVMe is little-endian throughout.
var le = binary.LittleEndian

// The target's parameters and limits.
const (
	version      = 0x01_03_00
	namespaceID  = 1
	blockShift   = 9
	blockSize    = 1 << blockShift
	transferLog  = 5 // MDTS
	maxTransfer  = 4096 << transferLog
	capsuleData  = 4096
	maxQueueSize = 128
	maxIOQueues  = 64   // per controller
	maxQueues    = 1024 // across all controllers
)

const (
	sqeSize, cqeSize = 64, 16
	allNamespaces    = 0xffffffff
	anyController    = 0xffff
	maxNQN           = 223
	discoveryNQN     = "nqn.2014-08.org.nvmexpress.discovery"
)

// The opcodes, and the types of opFabrics.
const (
	opFlush, opWrite, opRead = 0x00, 0x01, 0x02

	opGetLogPage  = 0x02
	opIdentify    = 0x06
	opAbort       = 0x08
	opSetFeatures = 0x09
	opGetFeatures = 0x0a
	opAsyncEvent  = 0x0c
	opKeepAlive   = 0x18
	opFabrics     = 0x7f

	fabricsSet, fabricsConnect, fabricsGet = 0x00, 0x01, 0x04
)

// The kinds of SGL descriptor.
const (
	sglInCapsule  = 0x01
	sglKeyed      = 0x40
	sglInvalidate = 0x4f // keyed, and the response may invalidate the key
)

// A status is a status code type and a status code.
type status uint16

const (
	success         status = 0x000
	invalidOpcode   status = 0x001
	invalidField    status = 0x002
	internalError   status = 0x006
	queueDeleted    status = 0x008
	invalidNS       status = 0x00b
	sequenceError   status = 0x00c
	badSGLLength    status = 0x00f
	badSGLType      status = 0x011
	badSGLOffset    status = 0x016
	lbaOutOfRange   status = 0x080
	capacityFull    status = 0x081
	asyncEventLimit status = 0x105
	invalidLogPage  status = 0x109
	notSaveable     status = 0x10d
	notChangeable   status = 0x10e
	connectFormat   status = 0x180
	connectInvalid  status = 0x182
	connectBadHost  status = 0x184
	writeFault      status = 0x280
	readError       status = 0x281

	doNotRetry status = 0x4000
	pending    status = 0xffff // internal: the command gets no response
)

// An sqe is a submission queue entry.
type sqe [sqeSize]byte

func (s *sqe) opcode() byte       { return s[0] }
func (s *sqe) fabricsType() byte  { return s[4] }
func (s *sqe) namespace() uint32  { return s.dword(1) }
func (s *sqe) dword(n int) uint32 { return le.Uint32(s[4*n:]) }
func (s *sqe) qword(n int) uint64 { return le.Uint64(s[4*n:]) }

// hasDataFromHost reports whether the opcode's direction bits specify host-to-controller data.
func (s *sqe) hasDataFromHost() bool {
	if s.opcode() == opFabrics {
		return s.fabricsType()&3 == 1
	}
	return s.opcode()&3 == 1
}

// An sgl is a decoded SGL descriptor, which locates a command's data.
type sgl struct {
	kind   byte
	addr   uint64 // an offset, for in-capsule data
	length int
	key    uint32
}

func (s *sqe) sgl() sgl {
	d := sgl{kind: s[39], addr: s.qword(6), length: int(s.dword(8))}
	if d.kind != sglInCapsule {
		d.length, d.key = d.length&0xffffff, le.Uint32(s[35:])
	}
	return d
}

// validate checks a command whose capsule has n bytes after the SQE.
func (s *sqe) validate(n int) status {
	const fusedBits, sglBits = 0x03, 0xc0
	switch d := s.sgl(); {
	case s[1]&fusedBits != 0 || s[1]&sglBits == 0 || d.length > maxTransfer:
		return invalidField
	case d.length == 0 || d.kind == sglKeyed || d.kind == sglInvalidate:
		return success
	case d.kind != sglInCapsule || !s.hasDataFromHost():
		return badSGLType
	case d.addr > uint64(n):
		return badSGLOffset
	case d.length > n-int(d.addr):
		return badSGLLength
	}
	return success
}

// parseString returns the string in a NUL-padded field.
func parseString(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return string(field)
}

// putPadded copies s to field, and fills the rest with spaces.
func putPadded(field []byte, s string) {
	copy(field[copy(field, s):], bytes.Repeat([]byte{' '}, len(field)))
}
