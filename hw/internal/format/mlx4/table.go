package mlx4

import (
	"encoding/binary"
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A table is the layout of one port table in the SET_PORT mailbox. A free slot is zero.
type table[T comparable] struct {
	selector uint32
	reserved int // reserved slots at the start
	size     int // bytes per entry
	put      func([]byte, T)
	get      func([]byte) T // zero unless the entry is valid
}

// The first two slots of the VLAN table are reserved for "no tag" and "unknown tag".
const slotNoVLAN, firstVLANSlot = 0, 2

const entryValid = 0x80 // in the first byte of a MAC or VLAN entry

var (
	macTable = table[hw.MAC]{
		selector: 2, size: 8,
		put: func(b []byte, mac hw.MAC) { b[0], *(*hw.MAC)(b[2:]) = entryValid, mac },
		get: func(b []byte) hw.MAC { return zeroUnlessValid(b, hw.MAC(b[2:])) },
	}
	vlanTable = table[hw.VLAN]{
		selector: 3, size: 4, reserved: firstVLANSlot,
		put: func(b []byte, id hw.VLAN) { binary.BigEndian.PutUint32(b, entryValid<<24|uint32(id)) },
		get: func(b []byte) hw.VLAN { return zeroUnlessValid(b, hw.VLAN(binary.BigEndian.Uint32(b)&0xfff)) },
	}
	gidTable = table[hw.GID]{
		selector: 5, size: 16,
		put: func(b []byte, gid hw.GID) { *(*hw.GID)(b) = gid },
		get: func(b []byte) hw.GID { return hw.GID(b) },
	}
)

func zeroUnlessValid[T any](entry []byte, value T) (zero T) {
	if entry[0]&entryValid == 0 {
		return zero
	}
	return value
}

// send encodes values as the complete table of port and sends it to fw.
func (t *table[T]) send(fw format.Firmware, port int, values []T) error {
	if capacity := format.TableSize - t.reserved; len(values) > capacity {
		return fmt.Errorf("%w: table has %d entries, but the port supports at most %d", hw.ErrLimit, len(values), capacity)
	}
	var zero T
	mailbox := make([]byte, format.TableSize*t.size)
	for i, v := range values {
		if v != zero {
			t.put(mailbox[(t.reserved+i)*t.size:], v)
		}
	}
	return fw(format.Command{Op: opSetPort, Modifier: t.selector<<8 | uint32(port), Mailbox: mailbox})
}

// receive is the inverse of send. It calls set with the table, up to its last used slot.
func (t *table[T]) receive(c format.Command, set func(port int, values []T) error) error {
	if len(c.Mailbox) != format.TableSize*t.size {
		return newCommandError(c)
	}
	var zero T
	values, used := make([]T, format.TableSize-t.reserved), 0
	for i := range values {
		if values[i] = t.get(c.Mailbox[(t.reserved+i)*t.size:]); values[i] != zero {
			used = i + 1
		}
	}
	return set(int(uint8(c.Modifier)), values[:used])
}
