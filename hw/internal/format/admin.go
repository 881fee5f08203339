package format

import (
	"time"

	"github.com/dpeng/dpeng/hw"
)

// Admin is the control path from a driver to a device: the operations that do not use a ring.
type Admin interface {
	// SupportsChecksums reports whether the device has checksum offload.
	SupportsChecksums() (bool, error)
	// Start initializes the device, with checksum offload enabled or disabled.
	Start(checksums bool) error
	// SetPath sets the peer address and the ACK timeout of an RC or UC QP.
	SetPath(qpn hw.QPN, to *Address, timeout time.Duration) error

	// SetGIDs, SetMACs and SetVLANs each replace one table of an Ethernet port. A zero
	// entry is a free slot.
	SetGIDs(port int, gids []hw.GID) error
	SetMACs(port int, macs []hw.MAC) error
	SetVLANs(port int, vlans []hw.VLAN) error
}

// The number of entries in a port's tables.
const (
	TableSize     = 128
	VLANTableSize = TableSize - 2 // mlx4 reserves two slots
)

// A Command is a firmware command. The firmware may write its output to Mailbox.
type Command struct {
	Op       uint16
	Modifier uint32
	Mailbox  []byte
}

// Firmware executes a command.
type Firmware func(Command) error

// A Commander is a [Format] that encodes some [Admin] calls as firmware commands.
type Commander interface {
	// NewCommandEncoder returns the driver side, which sends commands to fw. Calls that
	// have no command go to direct.
	NewCommandEncoder(fw Firmware, direct Admin) Admin
	// NewFirmware returns the device side, which decodes each command into a call to device.
	NewFirmware(device Admin) Firmware
}

// NewAdmin returns the Admin that a driver with format f uses to control device.
func NewAdmin(f Format, device Admin) Admin {
	if c, ok := f.(Commander); ok {
		return c.NewCommandEncoder(c.NewFirmware(device), device)
	}
	return device
}
