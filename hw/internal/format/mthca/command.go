package mthca

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// The firmware commands. Only the flags word of each mailbox is used.
const (
	opQueryDevLim = 0x03
	opInitHCA     = 0x07

	mailboxSize = 0x200

	devLimFlags     = 0x44 // offsets
	initHCAFlags    = 0x14
	devLimChecksums = 1 << 7 // bits
	initChecksums   = 7 << 3
)

// capUDIPCsum is the verbs device capability flag for checksum offload.
const capUDIPCsum = 1 << 18

// decodeCapabilities converts the QUERY_DEV_LIM flags to verbs capability flags. A CQE has
// a checksum field only in mem-free mode.
func decodeCapabilities(flags uint32, memFree bool) uint32 {
	return format.MaskIf(memFree && flags&devLimChecksums != 0, capUDIPCsum)
}

type commandEncoder struct {
	format.Admin
	firmware format.Firmware
}

// NewCommandEncoder returns an Admin that queries and enables checksum offload through fw.
func (Format) NewCommandEncoder(fw format.Firmware, direct format.Admin) format.Admin {
	return &commandEncoder{direct, fw}
}

func (c *commandEncoder) SupportsChecksums() (bool, error) {
	const memFree = true // This package implements only mem-free mode.
	mailbox := make([]byte, mailboxSize)
	if err := c.firmware(format.Command{Op: opQueryDevLim, Mailbox: mailbox}); err != nil {
		return false, err
	}
	return decodeCapabilities(format.WordAt(mailbox[devLimFlags:]).LoadRelaxed(), memFree)&capUDIPCsum != 0, nil
}

func (c *commandEncoder) Start(checksums bool) error {
	mailbox := make([]byte, mailboxSize)
	format.WordAt(mailbox[initHCAFlags:]).StoreRelaxed(format.MaskIf(checksums, initChecksums))
	return c.firmware(format.Command{Op: opInitHCA, Mailbox: mailbox})
}

// NewFirmware returns the decoder for the commands of NewCommandEncoder.
func (Format) NewFirmware(device format.Admin) format.Firmware {
	return func(c format.Command) error {
		switch {
		case len(c.Mailbox) != mailboxSize:
		case c.Op == opQueryDevLim:
			supported, err := device.SupportsChecksums()
			format.WordAt(c.Mailbox[devLimFlags:]).StoreRelaxed(format.MaskIf(supported, devLimChecksums))
			return err
		case c.Op == opInitHCA:
			return device.Start(format.WordAt(c.Mailbox[initHCAFlags:]).LoadRelaxed()&initChecksums == initChecksums)
		}
		return fmt.Errorf("%w: mthca command has opcode %#x and a %d-byte mailbox, expected opcode %#x or %#x and %d bytes",
			hw.ErrInvalid, c.Op, len(c.Mailbox), opQueryDevLim, opInitHCA, mailboxSize)
	}
}
