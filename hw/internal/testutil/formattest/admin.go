package formattest

import (
	"bytes"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A Device is a mock [format.Admin] that records its calls.
type Device struct {
	// HasChecksums is whether it reports support for checksum offload.
	HasChecksums bool
	// Err is the error that every call returns.
	Err error
	// Calls holds the arguments of each call.
	Calls [][]any
	// Commands holds each command as the firmware received it.
	Commands []format.Command
}

// NewDriver returns a driver-side Admin whose commands go through the firmware of c to d.
func (d *Device) NewDriver(c format.Commander) format.Admin {
	firmware := c.NewFirmware(d)
	return c.NewCommandEncoder(func(command format.Command) error {
		d.Commands = append(d.Commands, format.Command{Op: command.Op, Modifier: command.Modifier, Mailbox: bytes.Clone(command.Mailbox)})
		return firmware(command)
	}, nil)
}

func (d *Device) recordCall(arguments ...any) error {
	d.Calls = append(d.Calls, arguments)
	return d.Err
}

// SupportsChecksums implements [format.Admin].
func (d *Device) SupportsChecksums() (bool, error) { return d.HasChecksums, d.recordCall() }

// Start implements [format.Admin].
func (d *Device) Start(checksums bool) error { return d.recordCall(checksums) }

// SetPath implements [format.Admin].
func (d *Device) SetPath(qpn hw.QPN, to *format.Address, timeout time.Duration) error {
	return d.recordCall(qpn, *to, timeout)
}

// SetGIDs implements [format.Admin].
func (d *Device) SetGIDs(port int, gids []hw.GID) error { return d.recordCall(port, gids) }

// SetMACs implements [format.Admin].
func (d *Device) SetMACs(port int, macs []hw.MAC) error { return d.recordCall(port, macs) }

// SetVLANs implements [format.Admin].
func (d *Device) SetVLANs(port int, vlans []hw.VLAN) error { return d.recordCall(port, vlans) }
