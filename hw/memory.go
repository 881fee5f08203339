package hw

import "math"

// An MR is a memory region: memory that the device may access, identified by a key.
type MR interface {
	// Bytes returns the memory. For a region from [PD.Alloc], an access faults once
	// the region or its device is closed, unless Retain holds the memory.
	Bytes() []byte
	// SGE returns the SGE for n bytes at offset off. It panics if they are out of range, as
	// slicing does.
	SGE(off, n int) SGE
	// Remote returns the address and rkey of the region's first byte, for a peer's
	// requests.
	Remote() Remote

	// Deregister invalidates the keys and keeps the memory. The device writes nothing to
	// the region after it returns. The caller must not write to the region meanwhile.
	Deregister() error
	// Close deregisters the region and frees memory that came from [PD.Alloc].
	// It fails with [ErrBusy] while part of that memory is registered again.
	Close() error

	// Retain adds a reference that keeps memory from [PD.Alloc] mapped, with its
	// contents, until the matching Release. Closing the region or its device still
	// invalidates the keys at once. If the region is already closed, Retain adds no
	// reference and returns false.
	Retain() bool
	// Release drops a reference that Retain added. The last Release after the region
	// has closed unmaps the memory. Without a reference, Release does nothing.
	Release()
}

// A Key grants access to a region. It is an lkey in an [SGE], an rkey in a [Remote].
type Key uint32

// An SGE is one entry of a scatter/gather list: bytes within the region that
// LKey names. Inline data needs no region and no key.
type SGE struct {
	Buf  []byte
	LKey Key
}

// Remote is an address in a peer's region.
type Remote struct {
	Addr uint64
	RKey Key

	// EncodedLimit is maintained by WithLimit and Add. It is 1 more than Limit, or 0 if the
	// limit is unknown. It occupies what would be padding.
	EncodedLimit uint32 `json:",omitzero"`
}

// Add returns the address offset bytes further on.
func (r Remote) Add(offset int) Remote {
	if r.Addr += uint64(offset); r.EncodedLimit != 0 {
		return r.WithLimit(int64(r.EncodedLimit) - 1 - int64(offset))
	}
	return r
}

// WithLimit returns r, noting that the region ends length bytes after r.Addr. Package
// blocking rejects a request that exceeds the limit without posting it. Devices ignore it.
func (r Remote) WithLimit(length int64) Remote {
	if r.EncodedLimit = 0; length < math.MaxUint32 {
		r.EncodedLimit = uint32(max(length, 0)) + 1
	}
	return r
}

// Limit returns the bytes from r.Addr to the end of the region, or math.MaxInt if
// WithLimit has not set a limit below 4 GiB.
func (r Remote) Limit() int {
	if r.EncodedLimit == 0 {
		return math.MaxInt
	}
	return int(r.EncodedLimit) - 1
}

// Access is a set of access flags. Local reads are always allowed.
type Access uint8

// The access flags. A region with RemoteWrite or RemoteAtomic needs LocalWrite too.
const (
	LocalWrite Access = 1 << iota // receives, reads and atomics may write to the region
	RemoteWrite
	RemoteRead
	RemoteAtomic
	RemoteInvalidate // a peer's send with invalidate may revoke the keys

	// FullAccess is every flag except RemoteInvalidate.
	FullAccess = LocalWrite | RemoteWrite | RemoteRead | RemoteAtomic
)

// Has reports whether a includes all of required.
func (a Access) Has(required Access) bool { return a&required == required }

func (a Access) String() string {
	return bitNames(uint32(a), "local-write", "remote-write", "remote-read", "remote-atomic", "remote-invalidate")
}
