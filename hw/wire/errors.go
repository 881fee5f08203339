package wire

import "errors"

// Parse errors. They carry no field values, so that dropping a malformed packet does not allocate.
var (
	ErrNotRDMA   = errors.New("not an RDMA frame")
	ErrTruncated = errors.New("frame is truncated")
	ErrLength    = errors.New("packet length is inconsistent with the headers")
	ErrVersion   = errors.New("unknown header version")
	ErrOpcode    = errors.New("unknown opcode")
	ErrFragment  = errors.New("IP fragment")
	ErrIPOptions = errors.New("IPv4 header has options, which RoCE does not allow")
)

// Addressing and serialization errors.
var (
	ErrFraming   = errors.New("framing is invalid or does not match the link layer")
	ErrNoGRH     = errors.New("an Ethernet or multicast path needs a GRH")
	ErrFamily    = errors.New("source and destination GIDs have different IP versions")
	ErrGIDIndex  = errors.New("GID index is out of range or its table entry is empty")
	ErrPKeyIndex = errors.New("P_Key index is out of range or its table entry is empty")
)
