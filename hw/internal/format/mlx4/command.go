package mlx4

import (
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
)

// The opcodes of the firmware commands.
const (
	opSetPort = 0x0c // the modifier is selector<<8 | port
	// opSetPath is INIT2RTR_QP. Its modifier is the QPN. Here the mailbox holds only the
	// primary path, not the whole QP context.
	opSetPath = 0x1a
)

func newCommandError(c format.Command) error {
	return fmt.Errorf("%w: mlx4 command has opcode %#x, modifier %#x and a %d-byte mailbox, "+
		"expected SET_PORT (%#x) with a GID, MAC or VLAN table, or INIT2RTR_QP (%#x) with a %d-byte path",
		hw.ErrInvalid, c.Op, c.Modifier, len(c.Mailbox), opSetPort, opSetPath, pathSize)
}

// vlanTables holds the VLAN table of each port. The driver and the firmware each keep a
// copy, because a path refers to a VLAN by its slot index.
type vlanTables map[int][]hw.VLAN

// setIfOK stores the table of port if err, the result of the command, is nil. It returns err.
func (t vlanTables) setIfOK(port int, vlans []hw.VLAN, err error) error {
	if err == nil {
		t[port] = vlans
	}
	return err
}

type commandEncoder struct {
	format.Admin
	firmware format.Firmware
	vlans    vlanTables
}

// NewCommandEncoder returns an Admin that sends QP paths and port tables to fw.
func (Format) NewCommandEncoder(fw format.Firmware, direct format.Admin) format.Admin {
	return &commandEncoder{direct, fw, vlanTables{}}
}

func (c *commandEncoder) SetPath(qpn hw.QPN, to *format.Address, timeout time.Duration) error {
	mailbox := make([]byte, pathSize)
	if err := memutil.View[path](mailbox).put(to, timeout, c.vlans[int(to.Port)]); err != nil {
		return err
	}
	return c.firmware(format.Command{Op: opSetPath, Modifier: uint32(qpn), Mailbox: mailbox})
}

func (c *commandEncoder) SetGIDs(port int, gids []hw.GID) error {
	return gidTable.send(c.firmware, port, gids)
}

func (c *commandEncoder) SetMACs(port int, macs []hw.MAC) error {
	return macTable.send(c.firmware, port, macs)
}

func (c *commandEncoder) SetVLANs(port int, vlans []hw.VLAN) error {
	return c.vlans.setIfOK(port, vlans, vlanTable.send(c.firmware, port, vlans))
}

// NewFirmware returns the decoder for the commands of NewCommandEncoder.
func (Format) NewFirmware(device format.Admin) format.Firmware {
	vlans := vlanTables{}
	return func(c format.Command) error {
		switch selector := c.Modifier >> 8; {
		case c.Op == opSetPath && len(c.Mailbox) == pathSize:
			p := memutil.View[path](c.Mailbox)
			to, timeout, err := p.read(vlans[p.port()])
			if err != nil {
				return err
			}
			return device.SetPath(hw.QPN(c.Modifier), &to, timeout)
		case c.Op != opSetPort:
		case selector == gidTable.selector:
			return gidTable.receive(c, device.SetGIDs)
		case selector == macTable.selector:
			return macTable.receive(c, device.SetMACs)
		case selector == vlanTable.selector:
			return vlanTable.receive(c, func(port int, table []hw.VLAN) error {
				return vlans.setIfOK(port, table, device.SetVLANs(port, table))
			})
		}
		return newCommandError(c)
	}
}
