package sock

import "golang.org/x/sys/unix"

// Control is a sequence of control messages, in the layout of 64-bit Linux.
type Control []byte

// A ControlType is the cmsg_level and cmsg_type of a control message: level<<16 | type.
type ControlType uint32

// Append adds a message.
func (c Control) Append(kind ControlType, data []byte) Control {
	c = native.AppendUint64(c, uint64(unix.SizeofCmsghdr+len(data)))
	c = native.AppendUint32(c, uint32(kind>>16))
	c = native.AppendUint32(c, uint32(kind&0xffff))
	var pad [7]byte
	return append(append(c, data...), pad[:-len(data)&7]...)
}

// Next returns the first message and the remainder. kind is 0 if c has no complete message.
func (c Control) Next() (kind ControlType, data []byte, rest Control) {
	if len(c) < unix.SizeofCmsghdr {
		return 0, nil, nil
	}
	size := int(native.Uint64(c))
	if size < unix.SizeofCmsghdr || size > len(c) {
		return 0, nil, nil
	}
	kind = ControlType(native.Uint32(c[8:])<<16 | native.Uint32(c[12:]))
	return kind, c[unix.SizeofCmsghdr:size], c[min(size+-size&7, len(c)):]
}
