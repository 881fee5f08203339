package blocking

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/dpeng/dpeng/hw"
)

// RegionSize is the length of a marshaled [Region].
const RegionSize = 20

// A Region is the address, rkey and length of memory that a peer may access.
type Region struct {
	hw.Remote
	Len int64
}

// RegionOf describes all of mr.
func RegionOf(mr hw.MR) Region { return newRegion(mr.Remote(), int64(len(mr.Bytes()))) }

func newRegion(remote hw.Remote, length int64) Region {
	return Region{remote.WithLimit(length), length}
}

// Add returns the address offset bytes into the region. A call that would go beyond the
// region from that address fails with [hw.ErrInvalid], and the connection survives.
func (r Region) Add(offset int) hw.Remote {
	remaining := r.Len - int64(offset)
	if offset < 0 {
		remaining = 0
	}
	return r.Remote.Add(offset).WithLimit(remaining)
}

// AppendBinary appends the address, key and length, in 8, 4 and 8 big-endian bytes.
func (r Region) AppendBinary(b []byte) ([]byte, error) {
	b = binary.BigEndian.AppendUint64(b, r.Addr)
	b = binary.BigEndian.AppendUint32(b, uint32(r.RKey))
	return binary.BigEndian.AppendUint64(b, uint64(r.Len)), nil
}

// MarshalBinary returns what AppendBinary appends.
func (r Region) MarshalBinary() ([]byte, error) { return r.AppendBinary(make([]byte, 0, RegionSize)) }

// UnmarshalBinary decodes the result of MarshalBinary.
func (r *Region) UnmarshalBinary(b []byte) error {
	if len(b) != RegionSize {
		return fmt.Errorf("%w: region descriptor has %d bytes, expected %d", hw.ErrInvalid, len(b), RegionSize)
	}
	addr, key, length := binary.BigEndian.Uint64(b), binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint64(b[12:])
	if length > min(math.MaxInt64, math.MaxUint64-addr) {
		return fmt.Errorf("%w: region of %d bytes at %#x exceeds the address space", hw.ErrInvalid, length, addr)
	}
	*r = newRegion(hw.Remote{Addr: addr, RKey: hw.Key(key)}, int64(length))
	return nil
}
