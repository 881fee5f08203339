package hw

import "strings"

// A Device is an open HCA.
type Device interface {
	// Info describes the device. It never changes.
	Info() DeviceInfo
	// Port reports the current state of a port. Ports count from 1.
	Port(num int) (PortInfo, error)
	// Counters returns a port's counters.
	Counters(port int) (Counters, error)
	// Register adds a reference to an entry of a port's tables, and returns its index. With
	// the first reference, the port starts to receive on the GID, MAC or VLAN, and QPs can
	// use the P_Key. A MAC also adds its link-local GID. A full table gives [ErrLimit].
	Register(port int, entry Entry) (index int, err error)
	// Unregister drops a reference. The last one removes the entry, unless it is one of the
	// port's own.
	Unregister(port int, entry Entry) error

	// NewPD creates a protection domain.
	NewPD() (PD, error)
	// NewCQ creates a completion queue with depth entries.
	NewCQ(depth int) (CQ, error)

	// NextEvent returns the oldest pending event, without waiting. With none
	// pending the kind is [EventNone], or [EventProgress] if the call did work.
	NextEvent() Event
	// Notify prepares the caller to sleep. The channel receives once NextEvent has work or
	// an event, at once if it already has, and sometimes spuriously. Call Notify before
	// each wait. Of several waiters, one wakes.
	Notify() <-chan struct{}

	// Close closes the device and everything created from it.
	Close() error
}

// A PD is a protection domain. A QP can access only the regions of its own PD.
type PD interface {
	// Alloc returns size bytes of zeroed, page-aligned, registered memory
	// outside the Go heap. It is the fastest memory for the device. Alloc returns
	// [ErrLimit] if size exceeds the memory available on the host or in the cgroup.
	Alloc(size int, access Access) (MR, error)
	// Register registers memory that the caller owns. It must stay mapped
	// until the region is deregistered. Register returns [ErrLimit] if the untouched
	// anonymous pages of buf exceed the available memory.
	Register(buf []byte, access Access) (MR, error)
	// CheckSGE returns an [ErrInvalid] that names the cause, unless sge lies in a region
	// of this domain that has the required access.
	CheckSGE(sge SGE, required Access) error

	// NewQP creates a queue pair in [StateReset].
	NewQP(QPConfig) (QP, error)
	// NewSRQ creates a receive queue for QPs to share.
	NewSRQ(SRQConfig) (SRQ, error)
	// NewAH creates an address handle for UD sends from a port.
	NewAH(port int, path Path) (AH, error)

	// Close fails with [ErrBusy] while anything created from the domain is open.
	Close() error
}

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name   string
	Format string // layout of its rings, such as "mlx5"
	// Software is true if the CPU moves the data. Inline data then only costs a copy.
	Software bool
	GUID     uint64
	Ports    int
	Caps     Caps
	Limits   Limits
}

// Limits are the maximum sizes and counts that a device supports.
type Limits struct {
	QPs            int
	CQs            int
	MRs            int
	QueueDepth     int // requests in a send, receive or shared receive queue
	CQDepth        int
	SGEs           int // entries in a scatter/gather list
	MaxInlineData  int // bytes
	MaxMessageSize int // bytes
	MaxRDAtomic    int // reads and atomics in flight on a QP
}

// Caps is a set of optional features. Every device has RC.
type Caps uint32

// The optional features.
const (
	CapUC         Caps = 1 << iota // unreliable connected QPs
	CapUD                          // unreliable datagram QPs
	CapSRQ                         // shared receive queues
	CapAtomic                      // compare-swap and fetch-add
	CapInvalidate                  // send with invalidate
	CapSQD                         // pausing a send queue in StateSQD
	CapMulticast                   // UD multicast, on Ethernet ports
	CapSpecialQPs                  // SMI and GSI QPs
	CapChecksums                   // IPoIB checksum offload on UD
)

func (c Caps) String() string {
	return bitNames(uint32(c), "uc", "ud", "srq", "atomic", "invalidate", "sqd", "multicast", "special-qps", "checksums")
}

// Has reports whether c includes all of required.
func (c Caps) Has(required Caps) bool { return c&required == required }

// bitNames lists the set bits by name, lowest first.
func bitNames(bits uint32, names ...string) string {
	var set []string
	for i, name := range names {
		if bits&(1<<i) != 0 {
			set = append(set, name)
		}
	}
	if len(set) == 0 {
		return "none"
	}
	return strings.Join(set, ",")
}
